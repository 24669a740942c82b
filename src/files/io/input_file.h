#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

namespace bitlathe {

/// A regular file, read by position. It is never mapped, so resident memory stays small and a file
/// that changes meanwhile gives an error, not a crash or a mix of two files.
class InputFile {
 public:
  /// Refuses a Git LFS pointer, which is never what the caller wants.
  explicit InputFile(std::filesystem::path path);
  /// Bytes in memory, which must outlive this. Messages call them `name`.
  InputFile(std::filesystem::path name, std::span<const std::byte> bytes);
  ~InputFile();
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::size_t size() const { return size_; }

  /// Fills `out`, or throws. Several threads may read at once.
  void read(std::size_t offset, std::span<std::byte> out) const;
  /// The first `count` bytes, or all of a shorter file.
  [[nodiscard]] std::string head(std::size_t count) const;
  /// The whole file, which is refused if it is larger than `limit` bytes.
  [[nodiscard]] std::string contents(std::size_t limit) const;

  /// Throws the error for a file that should reach byte `needed` and does not.
  [[noreturn]] void fail_cut_short(std::size_t needed) const;

 private:
  void check_opened();
  void check_unchanged(int descriptor) const;

  std::filesystem::path path_;
  /// Once many files are open, a further one has no descriptor, and is opened here for each read.
  std::filesystem::path reopened_path_;
  int descriptor_ = -1;
  const std::byte* memory_ = nullptr;
  std::size_t size_ = 0;
  /// When it was last written before it was opened, in nanoseconds.
  std::uint64_t written_at_ = 0;
};

/// The sum of the files' sizes.
std::size_t total_size(std::span<const std::filesystem::path> files);

}  // namespace bitlathe
