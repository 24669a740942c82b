#pragma once

#include <string_view>
#include <vector>

#include "core/text.h"

namespace bitlathe {

/// Whether a version such as "0.17.1.dev3" is before the one with those `numbers`. What is not a
/// number counts as 0.
inline bool is_released_before(std::string_view version, const std::vector<int>& numbers) {
  std::vector<int> own;
  for (const std::string_view part : split(version, '.')) {
    own.push_back(parse_number<int>(part).value_or(0));
  }
  own.resize(numbers.size());
  return own < numbers;
}

}  // namespace bitlathe
