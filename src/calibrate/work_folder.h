#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "bitlathe/error.h"
#include "files/io/temporary.h"

namespace bitlathe {

/// Where a long run keeps each finished piece, as a file, so that the same command can go on after
/// an interruption. A file ends in a checksum of its name and bytes and of the run's fingerprint,
/// so a piece that is damaged, or is another run's, counts as missing.
class WorkFolder {
 public:
  enum class Use {
    /// Hidden beside the output, and held by one run at a time, which clears out others' pieces.
    Own,
    /// That of a run which has handed out a part of its work.
    Shared,
    /// Elsewhere, and gone afterwards.
    Throwaway,
  };

  WorkFolder(const std::filesystem::path& output, std::uint64_t fingerprint, Use use);
  /// Removes its own folder, unless that has pieces and discard() was not called.
  ~WorkFolder();
  WorkFolder(const WorkFolder&) = delete;
  WorkFolder& operator=(const WorkFolder&) = delete;

  /// What an interrupted run has left beside this output.
  static std::size_t bytes_kept_for(const std::filesystem::path& output);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::uint64_t fingerprint() const { return fingerprint_; }
  void discard() { discarded_ = true; }
  /// Throws it again. After a failure of the disk, it says where the work is kept.
  [[noreturn]] void rethrow(const Error& error) const;

  /// Reads it all, to check it. The piece's bytes are the first of the file of its name.
  [[nodiscard]] bool has(const std::string& piece) const;
  void remove(const std::string& piece) const;

  template <class T>
  void save(const std::string& piece, const std::vector<T>& values) const {
    save_bytes(piece, std::as_bytes(std::span(values)));
  }

  template <class T>
  [[nodiscard]] std::optional<std::vector<T>> load(const std::string& piece) const {
    std::vector<std::byte> bytes;
    if (!check(piece, &bytes)) return std::nullopt;
    std::vector<T> values(bytes.size() / sizeof(T));
    std::ranges::copy(bytes, std::as_writable_bytes(std::span(values)).begin());
    return values;
  }

  /// For a piece that was there a moment ago.
  template <class T>
  [[nodiscard]] std::vector<T> require(const std::string& piece) const {
    std::optional<std::vector<T>> values = load<T>(piece);
    if (!values) fail_lost(piece);
    return std::move(*values);
  }

 private:
  [[noreturn]] void fail_lost(const std::string& piece) const;
  void take_over(const std::filesystem::path& output);
  void save_bytes(const std::string& piece, std::span<const std::byte> bytes) const;
  bool check(const std::string& piece, std::vector<std::byte>* bytes) const;
  [[nodiscard]] std::uint64_t first_sum(const std::string& piece) const;

  std::uint64_t fingerprint_;
  std::optional<Temporary> throwaway_;
  std::filesystem::path path_;
  std::optional<FolderLock> lock_;
  bool discarded_ = false;
};

}  // namespace bitlathe
