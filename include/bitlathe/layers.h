// Layers for inference that take and return floats, and quantize their inputs on the fly: each row
// or convolution patch by its own range, so they need no calibration. Any number of threads may use
// a layer at once.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "bitlathe/context.h"
#include "bitlathe/products.h"
#include "bitlathe/scheme.h"
#include "bitlathe/tensor_data.h"

namespace bitlathe {

struct LayerOptions {
  /// For float weights. Quantized ones are taken as they are.
  Scheme scheme = {.dtype = DType::QInt8, .granularity = Granularity::per_channel(0)};
  Activations activations = Activations::Int7;
};

/// What should share a scale in a layer's weights of this type: an output channel, or in a linear
/// layer with codes of 4 bits or fewer, 32 neighbours. `rank` is the weights'.
Granularity layer_granularity(DType dtype, std::size_t rank);

/// What a layer does along with its product, while the values are in the cache:
///
///     output = clamp(product(input * input_scales) * output_scales + bias)
///
/// An empty list does nothing.
struct LayerSteps {
  Activations activations = Activations::Int7;
  /// For each input channel.
  std::vector<float> input_scales = {};
  /// For each output.
  std::vector<float> output_scales = {};
  std::vector<float> bias = {};
  /// A ReLU has the lowest 0. NaN stays NaN.
  float lowest = -std::numeric_limits<float>::infinity();
  float highest = std::numeric_limits<float>::infinity();
};

class QuantizedLinear {
 public:
  /// `weight` is [outputs, inputs], and `bias` is [outputs].
  explicit QuantizedLinear(const TensorData& weight, const std::optional<TensorData>& bias = {},
                           const LayerOptions& options = {},
                           const Context& context = Context::shared());

  /// [..., inputs] of any float type gives [..., outputs] of F32.
  [[nodiscard]] TensorData forward(const TensorData& input,
                                   const Context& context = Context::shared()) const;

  /// A layer that shares these weights, with those steps in place of its bias and activations.
  [[nodiscard]] QuantizedLinear with_steps(LayerSteps steps) const;
  /// The weights of some outputs as F32 [count, inputs], as an embedding looks them up.
  [[nodiscard]] TensorData rows(std::span<const std::int64_t> outputs,
                                const Context& context = Context::shared()) const;

  /// The quantized weight, from which the same layer can be made again.
  [[nodiscard]] TensorData weight() const { return weights_.unpack(); }
  /// The memory that the layer holds.
  [[nodiscard]] std::size_t byte_size() const;

 private:
  PackedWeights weights_;
  LayerSteps steps_;
};

/// Each pair is {height, width}.
struct ConvGeometry {
  std::array<std::size_t, 2> stride = {1, 1};
  /// Zeros on both sides.
  std::array<std::size_t, 2> padding = {0, 0};
  std::array<std::size_t, 2> dilation = {1, 1};
  std::size_t groups = 1;
};

class QuantizedConv2d {
 public:
  /// `weight` is [outputs, channels / groups, height, width], and `bias` is [outputs]. The scheme
  /// is f16, bf16, or codes with a scale for the tensor or for each output.
  explicit QuantizedConv2d(const TensorData& weight, const std::optional<TensorData>& bias = {},
                           const ConvGeometry& geometry = {}, const LayerOptions& options = {},
                           const Context& context = Context::shared());

  /// [batch, channels, height, width] or [channels, height, width] of any float type gives F32. If
  /// the input's strides put its channels last, which is faster, so do the result's.
  [[nodiscard]] TensorData forward(const TensorData& input,
                                   const Context& context = Context::shared()) const;

  /// A layer that shares these weights, with those steps in place of its bias and activations.
  [[nodiscard]] QuantizedConv2d with_steps(const LayerSteps& steps) const;

  /// The quantized weight, from which the same layer can be made again.
  [[nodiscard]] TensorData weight() const;
  /// The memory that the layer holds.
  [[nodiscard]] std::size_t byte_size() const;

 private:
  TensorMeta meta_;
  /// For each group, [outputs, height * width * channels].
  std::vector<PackedWeights> groups_;
  /// For each group too, with an input scale for each of those columns.
  std::vector<LayerSteps> steps_;
  ConvGeometry geometry_;
};

/// One direction of an LSTM or GRU layer, with its gates in PyTorch's order.
struct Recurrence {
  enum class Cell : std::uint8_t { Lstm, Gru };

  Cell cell;
  /// From the hidden state, of some width, to the gates.
  QuantizedLinear hidden;
  /// How many sequences each step has. Longer sequences come first, so the counts never rise.
  std::vector<std::size_t> batch_sizes;
  bool backwards = false;

  /// `gates` is the inputs' share, [sum of batch_sizes, 4 or 3 widths], in the order of the steps.
  /// `state` is [2 * sequences, width]: the hidden states and then the cells, which a GRU leaves
  /// alone. Gives the hidden state of each of those rows, and below them the last `state`.
  [[nodiscard]] TensorData forward(const TensorData& gates, const TensorData& state,
                                   const Context& context = Context::shared()) const;
};

}  // namespace bitlathe
