#pragma once

#include <filesystem>

namespace bitlathe {

/// A hidden file or folder beside an output's destination, which is removed with this object. It is
/// locked meanwhile, so the next writer there can tell what a killed process left, and removes it.
class Temporary {
 public:
  enum class Kind { File, Folder };

  Temporary(const std::filesystem::path& destination, Kind kind);
  ~Temporary();
  Temporary(const Temporary&) = delete;
  Temporary& operator=(const Temporary&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// A file is open for reading and writing.
  [[nodiscard]] int descriptor() const { return descriptor_; }

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
};

/// While it lives, no other writer moves an output of several parts into the destination's folder.
class CommitLock {
 public:
  explicit CommitLock(const std::filesystem::path& destination);
  ~CommitLock();
  CommitLock(const CommitLock&) = delete;
  CommitLock& operator=(const CommitLock&) = delete;

 private:
  int descriptor_;
};

/// Takes a folder for one process, if no other has it. A symbolic link is not followed.
class FolderLock {
 public:
  explicit FolderLock(const std::filesystem::path& folder);
  ~FolderLock();
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;

  [[nodiscard]] bool is_held() const { return is_held_; }

 private:
  int descriptor_;
  bool is_held_ = false;
};

/// Waits until a file's bytes are on the disk.
void sync_to_disk(const std::filesystem::path& file);
/// With `more` added. Does nothing if `from` is not there, or the file system has no modes.
void copy_mode(const std::filesystem::path& from, const std::filesystem::path& to,
               std::filesystem::perms more = std::filesystem::perms::none);

/// `error` is an errno. A file within a temporary folder is named as it would have ended up.
[[noreturn]] void fail_to_write(const std::filesystem::path& destination, int error);

}  // namespace bitlathe
