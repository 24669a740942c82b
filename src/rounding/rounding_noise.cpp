#include "rounding/rounding_noise.h"

#include <algorithm>
#include <cmath>

namespace bitlathe {

double expected_noise(const MatrixShape& shape, std::span<const float> weights, double largest_code,
                      const SmoothedInputs& inputs) {
  const float* weight = weights.data();
  double noise = 0;
  for (std::size_t row = 0; row < shape.rows; ++row) {
    float largest = 0;
    double squares = 0;
    double energy = 0;
    const std::size_t first = shape.first_channel(row);
    for (std::size_t c = first, end = first + shape.columns / shape.taps; c < end; ++c) {
      const float factor = inputs.factors[c];
      energy += inputs.energies[c] / (factor * factor) * static_cast<double>(shape.taps);
      for (std::size_t tap = 0; tap < shape.taps; ++tap) {
        const float scaled = *weight++ * factor;
        largest = std::max(largest, std::abs(scaled));
        squares += double{scaled} * scaled;
      }
    }
    const double weight_step = largest / largest_code;
    noise += inputs.step * inputs.step * squares + weight_step * weight_step * energy;
  }
  return noise;
}

}  // namespace bitlathe
