// Zip archives, as far as .npz needs them: members stored or deflated, of any size.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "files/io/output_file.h"
#include "files/stored/stored_tensor.h"

namespace bitlathe {

struct ZipMember {
  std::string name;
  std::size_t size;
  /// The first `count` bytes, or all of a shorter member, at little cost.
  std::function<std::string(std::size_t count)> head;
  /// The first call checks the whole member's CRC, and inflates it into a temporary file if needed.
  StoredTensor::Reader read;
};

std::vector<ZipMember> read_zip(const std::shared_ptr<const InputFile>& file);

/// Lays out an archive of stored members, whose contents others write.
class ZipLayout {
 public:
  /// A member that starts with `prefix`. Gives where its other `size` bytes go.
  std::size_t add(std::string name, std::string prefix, std::size_t size);
  [[nodiscard]] std::size_t file_size() const;
  /// Writes all but those bytes, which must be in place by now for their checksums.
  void seal(OutputFile& output) const;

 private:
  struct Member {
    std::string name;
    std::string prefix;
    std::size_t size;
    std::size_t header_offset;
  };

  std::vector<Member> members_;
  std::size_t end_ = 0;
  std::size_t directory_size_ = 0;
};

}  // namespace bitlathe
