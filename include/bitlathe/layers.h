// Layers for inference that take and return floats, and quantize their inputs on the fly: each row
// or convolution patch by its own range, so they need no calibration. Any number of threads may use
// a layer at once.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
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

class QuantizedLinear {
 public:
  /// `weight` is [outputs, inputs], and `bias` is [outputs].
  explicit QuantizedLinear(const TensorData& weight, const std::optional<TensorData>& bias = {},
                           const LayerOptions& options = {},
                           const Context& context = Context::shared());

  /// [..., inputs] of any float type gives [..., outputs] of F32.
  [[nodiscard]] TensorData forward(const TensorData& input,
                                   const Context& context = Context::shared()) const;

  /// The quantized weight, from which the same layer can be made again.
  [[nodiscard]] TensorData weight() const { return weights_.unpack(); }
  /// The memory that the layer holds.
  [[nodiscard]] std::size_t byte_size() const;

 private:
  PackedWeights weights_;
  std::vector<float> bias_;
  Activations activations_;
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

  /// The quantized weight, from which the same layer can be made again.
  [[nodiscard]] TensorData weight() const;
  /// The memory that the layer holds.
  [[nodiscard]] std::size_t byte_size() const;

 private:
  TensorMeta meta_;
  /// For each group, [outputs, height * width * channels].
  std::vector<PackedWeights> groups_;
  std::vector<float> bias_;
  ConvGeometry geometry_;
  Activations activations_;
};

}  // namespace bitlathe
