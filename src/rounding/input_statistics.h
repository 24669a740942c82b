#pragma once

#include <span>
#include <vector>

#include "bitlathe/hessian.h"
#include "rounding/matrix_shape.h"

namespace bitlathe {

/// The mean and the Hessians of the vectors that a layer's rows multiply.
class InputStatistics {
 public:
  InputStatistics(const MatrixShape& shape, bool with_hessians);

  /// Each vector has the columns of every group in turn. Those that are not finite are skipped.
  void add(std::span<const float> vectors, const Context& context);
  /// As if each value of every vector had been multiplied by its factor.
  void scale(std::span<const float> factors);

  /// For each group, or none if there is nothing to feed errors back by. Long rows are cut into
  /// bands, to bound the memory.
  [[nodiscard]] std::span<const Hessian> hessians() const;
  /// Bias correction: what rounding a row of that group takes from the mean of its output.
  [[nodiscard]] float mean_loss(std::size_t group, std::span<const float> row,
                                std::span<const float> rounded) const;

 private:
  std::size_t columns_;
  std::vector<double> sums_;
  std::size_t count_ = 0;
  std::vector<Hessian> hessians_;
};

}  // namespace bitlathe
