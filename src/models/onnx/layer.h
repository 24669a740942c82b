// A node with constant f32 weights, seen as a matrix with a row for each output channel.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "models/onnx/graph.h"
#include "rounding/matrix_shape.h"

namespace bitlathe::onnx {

struct Layer : MatrixShape {
  /// A table is what Gather takes rows from. Product stands for Gemm and MatMul. Other weights,
  /// such as a stack of matrices or an LSTM's, are held by an Identity node of their own, and have
  /// a row for each run along their last axis.
  enum class Kind { Convolution, Product, Table, Held };

  Kind kind;
  std::string node;
  std::string input;
  std::string weight;
  /// One constant for each row, or empty. A MatMul has it in the Add that is `bias_node`.
  std::string bias = {};
  std::string bias_node = {};
  bool shares_weights = false;
  /// Why no integer kernel can run it, if none can.
  std::string obstacle = {};
};

/// Whether that input of the node is weights that an Identity may hold.
bool can_be_held(const Node& node, std::size_t input, const TensorData* weights);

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
