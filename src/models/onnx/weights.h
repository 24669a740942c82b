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
#include "models/onnx/placement.h"
#include "rounding/input_statistics.h"

namespace bitlathe::onnx {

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
