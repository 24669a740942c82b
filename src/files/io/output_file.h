#pragma once

#include <cstddef>
#include <filesystem>
#include <span>

#include "files/io/temporary.h"

namespace bitlathe {

/// Where writing to `path` would put the bytes. A link may lead to a file that is not there yet.
std::filesystem::path end_of_links(std::filesystem::path path);

/// Throws if writing `destination` would replace one of `inputs`, under any name.
void refuse_to_replace(std::span<const std::filesystem::path> inputs,
                       const std::filesystem::path& destination);

/// A file that is written beside its destination and takes its place only on commit(). Without a
/// commit nothing is left.
class OutputFile {
 public:
  /// A result goes where a symbolic link leads, keeps the mode of the file that it replaces, and is
  /// on the disk before it has its name. Scratch files are our own, and need none of that.
  /// A private one is scratch that no other user may read, for a folder such as /tmp.
  enum class Use { Result, Scratch, Private };

  explicit OutputFile(const std::filesystem::path& destination, Use use = Use::Result);

  /// Makes the file `size` zero bytes long, so that a full disk shows before the work is done.
  void reserve(std::size_t size);
  /// Several threads may write different ranges at once.
  void write(std::size_t offset, std::span<const std::byte> bytes);
  /// Reads back what has been written.
  void read(std::size_t offset, std::span<std::byte> out) const;
  void commit();

  /// Where the bytes are until the commit, for checking them.
  [[nodiscard]] const std::filesystem::path& temporary_path() const { return temporary_.path(); }

 private:
  Use use_;
  std::filesystem::path destination_;
  Temporary temporary_;
};

}  // namespace bitlathe
