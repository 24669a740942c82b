#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "files/stored/stored_tensor.h"

namespace bitlathe {

/// Where everything lies in a file of tensors. What is between the pieces is zero.
struct FileLayout {
  std::vector<std::byte> header;
  /// From the start of the file, for each tensor.
  std::vector<std::size_t> offsets;
  std::size_t file_size = 0;

  /// Completes a layout whose offsets so far count from the start of the data.
  void put_in_front(std::string_view header_bytes, std::size_t data_start, std::size_t data_size);
};

/// Where `tensor` ends if it starts at `start`, with room left to add padding and a header.
std::size_t end_after(std::size_t start, const StoredTensor& tensor);

}  // namespace bitlathe
