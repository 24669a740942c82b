// Choosing one option for each item, for the least total cost within a number of bytes.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace bitlathe {

struct SizedOption {
  std::size_t bytes;
  double cost;
};

/// The index of each item's option. Every item has from 1 to 255, and the smallest ones together
/// must be within `budget`.
std::vector<std::size_t> choose_within(std::span<const std::vector<SizedOption>> items,
                                       std::size_t budget);

}  // namespace bitlathe
