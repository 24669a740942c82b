// Smoothing divides each input channel by a factor, and multiplies the weights that read it by the
// same. That changes nothing in float, and moves the burden of a few large channels from the inputs
// to the weights. This says how far that pays.
#pragma once

#include <array>
#include <span>

#include "rounding/matrix_shape.h"

namespace bitlathe {

/// A channel's factor is its size to one of these powers. The first leaves all as it is.
inline constexpr std::array kSmoothingPowers = {0.0F, 0.25F, 0.5F, 0.75F};

struct SmoothedInputs {
  /// For each channel: its factor, and its mean square before that.
  std::span<const float> factors;
  std::span<const double> energies;
  /// Between the levels that they are rounded to afterwards.
  double step;
};

/// The squared error that rounding the inputs and the weights adds to a layer's outputs, apart from
/// a constant factor. A row's largest weight becomes `largest_code`.
double expected_noise(const MatrixShape& shape, std::span<const float> weights, double largest_code,
                      const SmoothedInputs& inputs);

}  // namespace bitlathe
