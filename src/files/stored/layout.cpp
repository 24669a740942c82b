#include "files/stored/layout.h"

#include <span>

#include "core/fail.h"

namespace bitlathe {

void FileLayout::put_in_front(std::string_view header_bytes, std::size_t data_start,
                              std::size_t data_size) {
  const auto bytes = std::as_bytes(std::span(header_bytes));
  header.assign(bytes.begin(), bytes.end());
  for (std::size_t& offset : offsets) offset += data_start;
  file_size = data_start + data_size;
}

std::size_t end_after(std::size_t start, const StoredTensor& tensor) {
  constexpr std::size_t kLargest = std::size_t{1} << 62;
  if (start > kLargest || tensor.meta.byte_size() > kLargest) {
    fail(ErrorCode::LimitExceeded, "\"{}\" is too large for a file", tensor.name);
  }
  return start + tensor.meta.byte_size();
}

}  // namespace bitlathe
