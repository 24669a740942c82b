// What llama.cpp loses by rounding a matrix's inputs to 8 bits. The inputs share a scale in blocks
// as long as those of the weights' type, so the loss depends on that type.
#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <vector>

namespace bitlathe {

class ActivationRounding {
 public:
  explicit ActivationRounding(std::size_t columns);

  /// An input that is not finite is ignored.
  void add(std::span<const float> input, double weight);

  /// For whole rows of weights: the mean squared error that rounding adds to their products with
  /// one input, summed over the rows. 0 for a block length that the columns do not allow.
  [[nodiscard]] double loss(std::size_t block_values, std::span<const float> rows) const;

 private:
  /// By block length, each column's sum of squared errors.
  std::map<std::size_t, std::vector<double>> errors_;
  std::size_t inputs_ = 0;
};

}  // namespace bitlathe
