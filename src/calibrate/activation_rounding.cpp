#include "calibrate/activation_rounding.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "codecs/floats.h"

namespace bitlathe {

ActivationRounding::ActivationRounding(std::size_t columns) {
  for (const std::size_t length : {32, 256}) {
    if (columns % length == 0) errors_[length].resize(columns);
  }
}

void ActivationRounding::add(std::span<const float> input, double weight) {
  constexpr float kHighestCode = 127;
  if (find_unencodable(input, FLT_MAX)) return;
  ++inputs_;
  for (auto& [length, errors] : errors_) {
    for (std::size_t first = 0; first < input.size(); first += length) {
      float largest = 1e-20F;
      for (const float value : input.subspan(first, length))
        largest = std::max(largest, std::abs(value));
      const float step = largest / kHighestCode;
      for (std::size_t i = first; i < first + length; ++i) {
        const double error = input[i] - step * std::rint(input[i] / step);
        errors[i] += weight * error * error;
      }
    }
  }
}

double ActivationRounding::loss(std::size_t block_values, std::span<const float> rows) const {
  const auto found = errors_.find(block_values);
  if (found == errors_.end() || inputs_ == 0) return 0;
  const std::vector<double>& errors = found->second;
  double sum = 0;
  for (std::size_t i = 0; i < rows.size(); ++i)
    sum += errors[i % errors.size()] * rows[i] * rows[i];
  return sum / static_cast<double>(inputs_);
}

}  // namespace bitlathe
