#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace bitlathe {

/// A row's energy is its sum of squares. Above this many times the median, the row is an outlier.
inline constexpr double kOutlierEnergy = 16;

/// Each row's energy over the median row's. 0 if its energy is not finite, or if the median is 0.
std::vector<double> relative_energies(std::span<const float> rows, std::size_t width);

}  // namespace bitlathe
