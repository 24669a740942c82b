// Choosing one option for each item, for the least total cost within a number of bytes.
#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "files/stored/stored_tensor.h"

namespace bitlathe {

std::size_t count_weights(std::span<const StoredTensor> tensors);
/// `size` is in bytes ("90MB") or in bits for each of so many weights ("4.2bpw").
std::size_t parse_size(std::string_view size, std::size_t weights);
/// Throws if `size` is less than the `smallest` bytes that the model can take.
void require_size(std::string_view size, std::size_t smallest, std::size_t weights);

struct SizedOption {
  std::size_t bytes;
  double cost;
};

/// The index of each item's option. Every item has from 1 to 255, and the smallest ones together
/// must be within `budget`.
std::vector<std::size_t> choose_within(std::span<const std::vector<SizedOption>> items,
                                       std::size_t budget);

}  // namespace bitlathe
