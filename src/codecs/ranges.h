// Finding extremes. They are kept as integers that order as their floats do, with NaNs beyond the
// infinities, so that NaN is never lost and no target or order of work changes the result.
#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "bitlathe/scheme.h"

namespace bitlathe {

class Extremes {
 public:
  /// Starts `count` ranges, all empty.
  void reset(std::size_t count) {
    lows_.assign(count, INT32_MAX);
    highs_.assign(count, INT32_MIN);
  }
  [[nodiscard]] std::size_t size() const { return lows_.size(); }

  /// Widens range `first` to hold the first `run` values, the next range the next, and so on.
  void widen(std::span<const float> values, std::size_t run, std::size_t first);
  /// Widens the ranges from `first` on to hold those of `other`.
  void merge(const Extremes& other, std::size_t first);

  /// An empty range reads as [0, 0], and -0 as 0. One that saw NaN is not finite.
  [[nodiscard]] Range operator[](std::size_t index) const {
    return range_between(lows_[index], highs_[index]);
  }

  /// Every range. Gives false if any is not finite.
  bool read(std::vector<Range>& ranges) const;

 private:
  friend Range range_of(std::span<const float> values);

  static Range range_between(std::int32_t low, std::int32_t high) {
    return low > high ? Range{} : Range{value_of(low), value_of(high)};
  }
  static float value_of(std::int32_t key) {
    return std::bit_cast<float>(key < 0 ? key ^ INT32_MAX : key) + 0.0F;
  }

  std::vector<std::int32_t> lows_;
  std::vector<std::int32_t> highs_;
};

/// As Extremes would give for one range.
Range range_of(std::span<const float> values);

inline bool is_finite(Range range) { return std::isfinite(range.min) && std::isfinite(range.max); }

inline float largest_magnitude(Range range) {
  return std::max(std::abs(range.min), std::abs(range.max));
}

}  // namespace bitlathe
