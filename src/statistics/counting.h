// The inner loops of calibration. Values are finite, and results are the same on every target.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace bitlathe {

struct DeviationSums {
  double sum;
  double squares;
};

/// Of each value less `pivot`, in double.
DeviationSums sum_deviations(std::span<const float> values, float pivot);

/// Counts each value x but 0 in cell floor(x * scale), modulo the cells, and gives the count of
/// zeros. `scale` and the number of cells are powers of two, and x * scale fits 31 bits.
std::size_t count_in_cells(std::span<const float> values, float scale,
                           std::span<std::uint64_t> cells);

}  // namespace bitlathe
