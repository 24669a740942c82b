#pragma once

#include <cstddef>
#include <filesystem>
#include <span>

namespace bitlathe {

/// Throws if writing `destination` would replace one of `inputs`, under any name.
void refuse_to_replace(std::span<const std::filesystem::path> inputs,
                       const std::filesystem::path& destination);

/// A file that is written beside its destination and takes its place only on commit(). Without a
/// commit nothing is left. What a killed process left is removed by the next writer there.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path destination);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  /// Makes the file `size` zero bytes long, so that a full disk shows before the work is done.
  void reserve(std::size_t size);
  /// Several threads may write different ranges at once.
  void write(std::size_t offset, std::span<const std::byte> bytes);
  void commit();

  /// Where the bytes are until the commit, for checking them.
  [[nodiscard]] const std::filesystem::path& temporary_path() const { return temporary_; }

 private:
  [[noreturn]] void fail_to_write(int error) const;

  std::filesystem::path destination_;
  std::filesystem::path temporary_;
  int descriptor_ = -1;
};

}  // namespace bitlathe
