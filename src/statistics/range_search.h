// The range methods that search. Each tries ranges against the very levels that the scheme would
// give them, so it suits any number of bits and uneven codes alike.
#pragma once

#include <cstdint>

#include "bitlathe/calibration.h"

namespace bitlathe {

struct SearchInput {
  Range extremes;
  double mean;
  /// Exact zeros, which the histogram leaves out.
  std::uint64_t zeros;
  Scheme scheme;
};

Range least_squares_range(const Histogram& histogram, const SearchInput& input);
Range least_divergence_range(const Histogram& histogram, const SearchInput& input);

/// Throws if the method's parameter makes no sense.
void check_method(const RangeMethod& method);

}  // namespace bitlathe
