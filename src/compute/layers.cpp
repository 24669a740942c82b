#include "bitlathe/layers.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

#include "bitlathe/quantize.h"
#include "compute/float_kernel.h"
#include "compute/multiply.h"
#include "compute/reused_memory.h"
#include "core/fail.h"
#include "tensor/default_granularity.h"
#include "tensor/tiles.h"

namespace bitlathe {
namespace {

using Pair = std::array<std::size_t, 2>;

/// Far above any real stride, padding or dilation, and low enough for positions not to overflow.
constexpr std::size_t kLargestGeometry = std::size_t{1} << 20;

TensorData quantized_weight(const TensorData& weight, std::size_t rank, const LayerOptions& options,
                            const Context& context) {
  if (weight.shape().size() != rank) {
    fail(ErrorCode::ShapeMismatch, "this layer's weight has {} dimensions, not shape {}", rank,
         weight.shape());
  }
  return weight.is_quantized() ? weight.view(weight.meta())
                               : quantize(weight, options.scheme, context);
}

std::vector<float> bias_values(const std::optional<TensorData>& bias, std::size_t outputs) {
  if (!bias) return {};
  check_is_float(*bias, "a bias");
  if (bias->shape() != Shape{outputs}) {
    fail(ErrorCode::ShapeMismatch, "a layer of {0} outputs needs a bias of shape [{0}], not {1}",
         outputs, bias->shape());
  }
  return bias->iter<float>();
}

void check_steps(const LayerSteps& steps, std::size_t channels, std::size_t outputs) {
  const auto fits = [](const std::vector<float>& values, std::size_t count) {
    return values.empty() || values.size() == count;
  };
  if (fits(steps.input_scales, channels) &&

      fits(steps.output_scales, outputs) && fits(steps.bias, outputs))
    return;
  fail(ErrorCode::ShapeMismatch,
       "this layer's steps need {} input scales, and {} output scales and biases, or "
       "none",
       channels, outputs);
}

std::size_t bytes_of(const LayerSteps& steps) {
  return sizeof(float) *
         (steps.input_scales.size() + steps.output_scales.size() + steps.bias.size());
}

/// [a, b, c, d] of whole-byte elements, seen as [a, c, d, b].
TensorData channels_last_view(const TensorData& tensor) {
  const Shape& size = tensor.shape();
  const Shape& stride = tensor.meta().strides();
  return tensor.view(TensorMeta::from_shape_and_strides(
      {size[0], size[2], size[3], size[1]}, {stride[0], stride[2], stride[3], stride[1]},
      tensor.meta().storage_offset(), tensor.dtype()));
}

/// The strides of [a, b, c, d] when b is stored last.
Shape channels_last_strides(const Shape& size) {
  return {size[1] * size[2] * size[3], 1, size[3] * size[1], size[1]};
}

QuantizationParams params_of_outputs(QuantizationParams params, std::size_t first,
                                     std::size_t count) {
  if (params.scales.size() == 1) {
    params.granularity = Granularity::per_tensor();
    return params;
  }
  const auto keep = [&](auto& values) {
    if (values.empty()) return;
    const auto kept = std::span(values).subspan(first, count);
    values = std::remove_reference_t<decltype(values)>(kept.begin(), kept.end());
  };
  keep(params.scales);
  keep(params.zero_points);
  keep(params.offsets);
  params.granularity = Granularity::per_channel(0);
  return params;
}

/// Reads one group's patches as rows of [kernel height, kernel width, channels].
struct Patches {
  const float* operator()(std::size_t first, std::size_t count, float* room) const {
    float* out = room;
    for (std::size_t row = first; row < first + count; ++row) {
      const std::size_t line = row / result[1];
      const float* image = pixels + line / result[0] * size[0] * size[1] * pixel_stride;
      // Positions in the padding before the image wrap around, and so fail the same test as those
      // after it.
      const std::size_t top = line % result[0] * geometry.stride[0] - geometry.padding[0];
      const std::size_t left = row % result[1] * geometry.stride[1] - geometry.padding[1];
      const bool adjoining = geometry.dilation[1] == 1 && channels == pixel_stride &&
                             left < size[1] && left + kernel[1] <= size[1];
      const std::size_t taps = adjoining ? kernel[1] : 1;
      for (std::size_t i = 0; i < kernel[0]; ++i) {
        const std::size_t y = top + i * geometry.dilation[0];
        for (std::size_t j = 0; j < kernel[1]; j += taps) {
          const std::size_t x = left + j * geometry.dilation[1];
          out = y < size[0] && x < size[1]
                    ? std::copy_n(image + (y * size[1] + x) * pixel_stride, taps * channels, out)
                    : std::fill_n(out, taps * channels, 0.0F);
        }
      }
    }
    return room;
  }

  /// Channels last, from the group's first.
  const float* pixels;
  std::size_t pixel_stride;
  std::size_t channels;
  Pair size;
  Pair kernel;
  Pair result;
  ConvGeometry geometry;
};

/// Reads the pixels of [batch, all channels, plane] as rows of some of the channels.
struct Pixels {
  const float* operator()(std::size_t first, std::size_t count, float* room) const {
    for (std::size_t done = 0, run = 0; done < count; done += run) {
      const std::size_t pixel = (first + done) % plane;
      run = std::min(count - done, plane - pixel);
      transpose(planes + (first + done) / plane * all_channels * plane + pixel, plane, channels,
                run, room + done * channels, channels);
    }
    return room;
  }

  const float* planes;
  std::size_t all_channels;
  std::size_t channels;
  std::size_t plane;
};

/// Contiguous, aligned F32, in place if it is that already.
TensorData as_floats(const TensorData& tensor, const Context& context) {
  return is_plain_f32(tensor) ? tensor.view(tensor.meta()) : dequantize(tensor, context);
}

TensorData with_channels_last(const TensorData& planar, const Context& context) {
  const Shape& size = planar.shape();
  const Pixels pixels{planar.as_slice<float>().data(), size[1], size[1], size[2] * size[3]};
  TensorData result = reused_tensor({size[0], size[2], size[3], size[1]}, DType::F32);
  float* out = result.as_mut_slice<float>().data();
  parallel_for(context, size[0] * pixels.plane, round_up(divide_up(8 * kTileValues, size[1]), 16),
               [&](std::size_t begin, std::size_t end) {
                 pixels(begin, end - begin, out + begin * size[1]);
               });
  return result;
}

}  // namespace

Granularity layer_granularity(DType dtype, std::size_t rank) {
  return default_granularity(dtype,
                             rank > 2 ? WeightUse::ConvolutionLayer : WeightUse::LinearLayer);
}

QuantizedLinear::QuantizedLinear(const TensorData& weight, const std::optional<TensorData>& bias,
                                 const LayerOptions& options, const Context& context)
    : weights_(quantized_weight(weight, 2, options, context), WeightLayout::OutputsByInputs,
               context),
      steps_{.activations = options.activations, .bias = bias_values(bias, weights_.outputs())} {}

QuantizedLinear QuantizedLinear::with_steps(LayerSteps steps) const {
  check_steps(steps, weights_.inputs(), weights_.outputs());
  QuantizedLinear layer = *this;
  layer.steps_ = std::move(steps);
  return layer;
}

TensorData QuantizedLinear::rows(std::span<const std::int64_t> outputs,
                                 const Context& context) const {
  const WeightStorage& weights = WeightStorage::of(weights_);
  const std::size_t inputs = weights.inputs;
  TensorData result = reused_tensor({outputs.size(), inputs}, DType::F32);
  float* out = result.as_mut_slice<float>().data();
  const auto copy_rows = [&](std::size_t begin, std::size_t end) {
    for (std::size_t i = begin; i < end; ++i) {
      if (outputs[i] < 0 || std::cmp_greater_equal(outputs[i], weights.outputs)) {
        fail(ErrorCode::IndexOutOfBounds, "there is no row {} in a table of {}", outputs[i],
             weights.outputs);
      }
      const auto row = static_cast<std::size_t>(outputs[i]);
      if (weights.panels) {
        weights.panels->decode_output(row, out + i * inputs);
      } else {
        TileReader(weights.matrix).values_into({row * inputs, inputs}, out + i * inputs);
      }
    }
  };
  parallel_for(context, outputs.size(), divide_up(8 * kTileValues, inputs + 1), copy_rows);
  return result;
}

TensorData QuantizedLinear::forward(const TensorData& input, const Context& context) const {
  return multiply(input, weights_, steps_, context);
}

std::size_t QuantizedLinear::byte_size() const { return weights_.byte_size() + bytes_of(steps_); }

QuantizedConv2d::QuantizedConv2d(const TensorData& weight, const std::optional<TensorData>& bias,
                                 const ConvGeometry& geometry, const LayerOptions& options,
                                 const Context& context)
    : geometry_(geometry) {
  const TensorData quantized = quantized_weight(weight, 4, options, context);
  meta_ = quantized.meta();
  const Shape& shape = meta_.shape();
  for (std::size_t axis = 0; axis < 2; ++axis) {
    const auto [least, most] = std::minmax(geometry.stride[axis], geometry.dilation[axis]);
    if (least == 0 || std::max(most, geometry.padding[axis]) > kLargestGeometry) {
      fail(ErrorCode::InvalidArgument,
           "stride {} and dilation {} must be at least 1, and they and padding {} at most {}",
           geometry.stride, geometry.dilation, geometry.padding, kLargestGeometry);
    }
  }
  if (meta_.numel() == 0 || geometry.groups == 0 || shape[0] % geometry.groups != 0) {
    fail(ErrorCode::ShapeMismatch,
         "a weight of shape {} cannot make {} groups; it needs values, and as many outputs in each",
         shape, geometry.groups);
  }
  const std::optional<QuantizationParams>& params = meta_.quantization();
  const auto is_per_output = [&] {
    return params->scales.size() == 1 || (params->granularity.kind == Granularity::Kind::Channel &&
                                          params->granularity.axis % 4 == 0);
  };
  if (quantized.is_quantized() && !(params && is_per_output())) {
    fail(ErrorCode::Unsupported,
         "a convolution cannot use {}; give it one scale for each output, as in \"int8,channel\"",
         quantized.scheme().name());
  }

  const TensorData elements =
      channels_last_view(params ? quantized.codes() : quantized.view(meta_)).contiguous(context);
  const std::size_t outputs = shape[0] / geometry.groups;
  const TensorMeta matrix =
      TensorMeta::from_shape({outputs, meta_.numel() / shape[0]}, elements.dtype());
  for (std::size_t group = 0; group < geometry.groups; ++group) {
    TensorData part = elements.view(matrix.with_storage_offset(group * matrix.numel()));
    if (params) {
      part = TensorData::quantized(part, meta_.dtype(),
                                   params_of_outputs(*params, group * outputs, outputs));
    }
    groups_.emplace_back(part, WeightLayout::OutputsByInputs, context);
  }
  steps_ =
      with_steps({.activations = options.activations, .bias = bias_values(bias, shape[0])}).steps_;
}

QuantizedConv2d QuantizedConv2d::with_steps(const LayerSteps& steps) const {
  const Shape& shape = meta_.shape();
  check_steps(steps, shape[1] * groups_.size(), shape[0]);
  QuantizedConv2d layer = *this;
  layer.steps_.clear();
  for (std::size_t group = 0; group < groups_.size(); ++group) {
    const auto part = [&](std::span<const float> all, std::size_t copies) {
      const auto own =
          all.subspan(group * all.size() / groups_.size(), all.size() / groups_.size());
      std::vector<float> values;
      for (std::size_t i = 0; i < copies; ++i) values.insert(values.end(), own.begin(), own.end());
      return values;
    };
    const std::size_t taps = shape[2] * shape[3];
    layer.steps_.push_back({steps.activations, part(steps.input_scales, taps),
                            part(steps.output_scales, 1), part(steps.bias, 1), steps.lowest,
                            steps.highest});
  }
  return layer;
}

TensorData QuantizedConv2d::forward(const TensorData& input, const Context& context) const {
  check_is_float(input, "a convolution");
  const std::size_t channels = meta_.shape()[1];
  const std::size_t all_channels = channels * groups_.size();
  const std::size_t rank = input.shape().size();
  if ((rank != 3 && rank != 4) || input.shape()[rank - 3] != all_channels) {
    fail(ErrorCode::ShapeMismatch,
         "this convolution takes [batch, {0}, height, width] or [{0}, height, width], not {1}",
         all_channels, input.shape());
  }
  Shape size = input.shape();
  Shape strides = input.meta().strides();
  if (rank == 3) {
    size.insert(size.begin(), 1);
    strides.insert(strides.begin(), 0);
  }
  const TensorData batch = input.view(TensorMeta::from_shape_and_strides(
      size, strides, input.meta().storage_offset(), input.dtype()));

  const Pair kernel = {meta_.shape()[2], meta_.shape()[3]};
  Pair extent = {};
  for (std::size_t axis = 0; axis < 2; ++axis) {
    const std::size_t reach = (kernel[axis] - 1) * geometry_.dilation[axis] + 1;
    const std::size_t padded = size[2 + axis] + 2 * geometry_.padding[axis];
    if (padded < reach) {
      fail(ErrorCode::ShapeMismatch,
           "input {} with padding {} is smaller than kernel {} with dilation {}", input.shape(),
           geometry_.padding, kernel, geometry_.dilation);
    }
    extent[axis] = (padded - reach) / geometry_.stride[axis] + 1;
  }

  const bool planar = batch.meta().is_contiguous() || strides[1] != 1;
  const bool pointwise =
      kernel == Pair{1, 1} && geometry_.stride == Pair{1, 1} && geometry_.padding == Pair{0, 0};
  TensorData source =
      as_floats(planar ? batch.view(batch.meta()) : channels_last_view(batch), context);
  if (planar && !pointwise) source = with_channels_last(source, context);
  const float* values = source.as_slice<float>().data();

  Shape shape = {size[0], meta_.shape()[0], extent[0], extent[1]};
  TensorData result = reused_tensor(shape, DType::F32);
  float* out = result.as_mut_slice<float>().data();
  const std::size_t plane = extent[0] * extent[1];
  const std::size_t outputs = shape[1] / groups_.size();
  for (std::size_t group = 0; group < groups_.size() && size[0] != 0; ++group) {
    RowReader read = Patches{values + group * channels,
                             all_channels,
                             channels,
                             {size[2], size[3]},
                             kernel,
                             extent,
                             geometry_};
    if (pointwise && planar) {
      read = Pixels{values + group * channels * plane, all_channels, channels, plane};
    } else if (pointwise && groups_.size() == 1) {
      read = [&](std::size_t first, std::size_t, float*) { return values + first * channels; };
    }
    const Destination to = planar
                               ? Destination{out + group * outputs * plane, shape[1] * plane, plane}
                               : Destination{out + group * outputs, shape[1]};
    multiply(read, {size[0] * plane, groups_[group], steps_[group], to}, context);
  }

  strides = planar ? result.meta().strides() : channels_last_strides(shape);
  if (rank == 3) {
    shape.erase(shape.begin());
    strides.erase(strides.begin());
  }
  return result.view_mut(TensorMeta::from_shape_and_strides(shape, strides, 0, DType::F32));
}

TensorData QuantizedConv2d::weight() const {
  std::vector<std::byte> bytes;
  DType dtype = meta_.dtype();
  for (const PackedWeights& group : groups_) {
    const TensorData elements = meta_.quantization() ? group.unpack().codes() : group.unpack();
    bytes.insert(bytes.end(), elements.as_bytes().begin(), elements.as_bytes().end());
    dtype = elements.dtype();
  }
  const TensorData elements =
      TensorData::borrow(bytes, TensorMeta::from_shape_and_strides(
                                    meta_.shape(), channels_last_strides(meta_.shape()), 0, dtype));
  return meta_.quantization()
             ? TensorData::quantized(elements, meta_.dtype(), *meta_.quantization())
             : elements.contiguous();
}

std::size_t QuantizedConv2d::byte_size() const {
  std::size_t bytes = 0;
  for (const LayerSteps& steps : steps_) bytes += bytes_of(steps);
  for (const PackedWeights& group : groups_) bytes += group.byte_size();
  return bytes;
}

}  // namespace bitlathe
