// Rounding a layer's weights to integer codes.
//
// On x86 without VNNI, ONNX Runtime adds each two neighbouring products of a uint8 input and an
// int8 weight in 16 bits, with saturation. The usual cure is to give up a bit of every weight.
// Here only the sum of each such pair of codes is held within ±128, which is enough: 255 * 128
// fits. The pairs are neighbours in the order of taps, then channels.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "bitlathe/error_measures.h"
#include "bitlathe/hessian.h"
#include "models/onnx/placement.h"

namespace bitlathe::onnx {

/// The mean and the Hessians of the vectors that a layer's rows multiply.
class InputStatistics {
 public:
  InputStatistics(const Layer& layer, bool with_hessians);

  /// As input_vectors gives them.
  void add(std::span<const float> vectors, const Context& context);

  /// Zero if nothing was seen.
  [[nodiscard]] double mean(std::size_t group, std::size_t column) const;

  /// Errors are fed back within a span of columns. Long rows have several, to bound the memory.
  struct Span {
    std::size_t group;
    std::size_t first;
    Hessian hessian;
  };
  [[nodiscard]] const std::vector<Span>& spans() const { return spans_; }

 private:
  std::size_t columns_;
  std::vector<double> sums_;
  std::size_t count_ = 0;
  std::vector<Span> spans_;
};

struct RoundedWeights {
  /// In the shape of the weights.
  std::shared_ptr<const Constant> codes;
  /// [rows], or for blocks [blocks, rows].
  TensorData scales;
  std::size_t block_size = 0;
  /// Bias correction: what rounding takes from the mean of each row's output.
  std::vector<float> bias_correction;
  ErrorMeasures error;
};

struct RoundingOptions {
  Form form;
  /// For Form::Blocks.
  std::size_t block_size = 0;
  /// For each row, or empty.
  std::span<const float> least_scales = {};
  const InputStatistics* inputs = nullptr;
  /// Makes up for each error in the columns that are still to be rounded.
  bool feedback = false;
};

/// The weights must be finite.
RoundedWeights round_weights(const Model& model, const Layer& layer, const RoundingOptions& options,
                             const Context& context);

/// Throws if a layer's weights or bias hold NaN or infinity.
void require_finite(const Model& model, const Layer& layer);

}  // namespace bitlathe::onnx
