#pragma once

#include <cstddef>

namespace bitlathe {

/// A layer's weights as a matrix with a row for each output. A convolution has `taps` neighbouring
/// columns for each input channel of the row's group.
struct MatrixShape {
  std::size_t rows = 0;
  std::size_t columns = 0;
  std::size_t taps = 1;
  std::size_t groups = 1;

  [[nodiscard]] std::size_t input_channels() const { return groups * columns / taps; }
  [[nodiscard]] std::size_t group_of(std::size_t row) const { return row / (rows / groups); }
  /// The input channel that a row's first column multiplies.
  [[nodiscard]] std::size_t first_channel(std::size_t row) const {
    return group_of(row) * (columns / taps);
  }
};

}  // namespace bitlathe
