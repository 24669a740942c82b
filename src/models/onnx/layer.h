// A node with constant f32 weights, seen as a matrix with a row for each output channel.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "models/onnx/graph.h"

namespace bitlathe::onnx {

struct Layer {
  /// A table is what Gather takes rows from. Product stands for Gemm and MatMul.
  enum class Kind { Convolution, Product, Table };

  Kind kind;
  std::string node;
  std::string input;
  std::string weight;
  /// One constant for each row, or empty. A MatMul has it in the Add that is `bias_node`.
  std::string bias = {};
  std::string bias_node = {};
  std::size_t rows = 0;
  /// A convolution has `taps` neighbouring columns for each input channel of the row's group.
  std::size_t columns = 0;
  std::size_t taps = 1;
  std::size_t groups = 1;
  bool shares_weights = false;
  /// Why no integer kernel can run it, if none can.
  std::string obstacle = {};

  [[nodiscard]] std::size_t input_channels() const { return groups * columns / taps; }
  /// The input channel that a row's first column multiplies.
  [[nodiscard]] std::size_t first_channel(std::size_t row) const {
    return row / (rows / groups) * (columns / taps);
  }
};

std::optional<Layer> layer_of(const Node& node, const Model& model, const Links& links);

/// A contiguous copy of a matrix, with its axes swapped.
TensorData transposed(const TensorData& matrix);

/// The weights as [rows, columns]: a view, where they are stored so.
TensorData matrix_of(const Model& model, const Layer& layer);
/// Zeros if it has none.
std::vector<float> bias_of(const Model& model, const Layer& layer);

/// Multiplies the weights by a factor for each row and one for each input channel. An empty list
/// stands for ones. The bias stays.
void scale_weights(Model& model, const Layer& layer, std::span<const float> by_row,
                   std::span<const float> by_channel);

/// Up to `most` of the vectors that the rows multiply in this input, evenly spread, each with the
/// columns of every group in turn. `seed` shifts which.
std::vector<float> input_vectors(const Node& node, const Layer& layer, const Shape& weight_shape,
                                 const TensorData& input, std::size_t most, std::size_t seed);

}  // namespace bitlathe::onnx
