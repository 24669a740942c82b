#include "models/onnx/layer.h"

#include <algorithm>
#include <random>

#include "core/sizes.h"

namespace bitlathe::onnx {
namespace {

bool is_bias(const Model& model, const std::string& name, std::size_t rows) {
  const TensorData* data = model.floats(name);
  return data != nullptr && data->shape() == Shape{rows};
}

/// How a convolution's window moves along one axis of its input.
struct Sweep {
  std::int64_t size;
  std::int64_t taps;
  std::int64_t stride;
  std::int64_t dilation;
  std::int64_t padding = 0;
  std::int64_t positions = 0;
};

std::vector<Sweep> sweeps_of(const Node& node, const Shape& weights, const Shape& input) {
  const std::size_t axes = weights.size() - 2;
  const auto listed = [&](const char* key, std::size_t i, std::int64_t otherwise) {
    const Integers values = node.attribute(key, Integers());
    return i < values.size() ? values[i] : otherwise;
  };
  const std::string automatic = node.attribute("auto_pad", std::string());
  std::vector<Sweep> sweeps;
  for (std::size_t i = 0; i < axes; ++i) {
    Sweep sweep = {static_cast<std::int64_t>(input[i + 2]),
                   static_cast<std::int64_t>(weights[i + 2]), listed("strides", i, 1),
                   listed("dilations", i, 1)};
    const std::int64_t reach = (sweep.taps - 1) * sweep.dilation + 1;
    if (automatic.starts_with("SAME")) {
      sweep.positions = (sweep.size + sweep.stride - 1) / sweep.stride;
      const std::int64_t total = (sweep.positions - 1) * sweep.stride + reach - sweep.size;
      sweep.padding = std::max<std::int64_t>(total + (automatic == "SAME_LOWER" ? 1 : 0), 0) / 2;
    } else {
      sweep.padding = listed("pads", i, 0);
      const std::int64_t padded = sweep.size + sweep.padding + listed("pads", axes + i, 0);
      sweep.positions = padded < reach ? 0 : (padded - reach) / sweep.stride + 1;
    }
    sweeps.push_back(sweep);
  }
  return sweeps;
}

/// Where in a channel a tap of the window at `position` lies; negative in the padding.
std::int64_t offset_of(std::span<const Sweep> sweeps, std::int64_t position, std::int64_t tap) {
  std::int64_t offset = 0;
  std::int64_t stride = 1;
  for (auto sweep = sweeps.rbegin(); sweep != sweeps.rend(); ++sweep) {
    const std::int64_t at = position % sweep->positions * sweep->stride +
                            tap % sweep->taps * sweep->dilation - sweep->padding;
    if (at < 0 || at >= sweep->size) return -1;
    offset += at * stride;
    stride *= sweep->size;
    position /= sweep->positions;
    tap /= sweep->taps;
  }
  return offset;
}

/// Shorter rows are more likely coordinates than weights, and would gain nothing beside a scale.
constexpr std::size_t kShortestRow = 16;

std::optional<Layer> held_layer(const Node& holder, const Model& model, const Links& links) {
  const TensorData* weights = model.floats(holder.inputs[0]);
  const Node* reader = links.sole_reader(holder.outputs[0]);
  if (reader == nullptr ||
      !can_be_held(*reader,
                   std::ranges::find(reader->inputs, holder.outputs[0]) - reader->inputs.begin(),
                   weights))
    return std::nullopt;
  Layer layer = {{}, Layer::Kind::Held, holder.name, "", holder.inputs[0]};
  layer.columns = weights->shape().back();
  layer.rows = weights->num_elements() / layer.columns;
  layer.shares_weights = links.readers(layer.weight).size() > 1;
  const auto is_held = [&](std::size_t input) {
    const Node* maker = links.producer(reader->input(input));
    return maker != nullptr && maker->op == "Identity" &&
           can_be_held(*reader, input, model.floats(maker->inputs[0]));
  };
  if (reader->op != "LSTM" || reader->integer("layout", 0) != 0 || !is_held(1) || !is_held(2))
    layer.obstacle = "ONNX Runtime has no int8 kernel for it";
  return layer;
}

}  // namespace

bool can_be_held(const Node& node, std::size_t input, const TensorData* weights) {
  constexpr std::size_t kFewestWeights = 1024;
  if (weights == nullptr || weights->shape().size() < 2 ||
      weights->num_elements() < kFewestWeights || weights->shape().back() < kShortestRow)
    return false;
  if (node.is("LSTM GRU RNN")) return (input == 1 || input == 2) && weights->shape().size() == 3;
  return node.op == "Einsum" || (node.is("MatMul Gemm com.microsoft.FusedMatMul") && input < 2) ||
         (node.is("com.microsoft.Attention com.microsoft.FusedGemm com.microsoft.FusedConv") &&
          input == 1);
}

std::optional<Layer> layer_of(const Node& node, const Model& model, const Links& links) {
  if (node.op == "Identity") return held_layer(node, model, links);
  if (!node.is("Conv ConvTranspose Gemm MatMul Gather")) return std::nullopt;
  const bool is_table = node.op == "Gather";
  Layer layer = {{},
                 node.is("Gemm MatMul") ? Layer::Kind::Product
                 : is_table             ? Layer::Kind::Table
                                        : Layer::Kind::Convolution,
                 node.name,
                 node.inputs[is_table ? 1 : 0],
                 node.inputs[is_table ? 0 : 1]};
  const TensorData* weights = model.floats(layer.weight);
  if (weights == nullptr || weights->num_elements() == 0 || model.constants.contains(layer.input)) {
    return std::nullopt;
  }
  const Shape& shape = weights->shape();
  if (layer.kind == Layer::Kind::Convolution ? shape.size() < 3 : shape.size() != 2)
    return std::nullopt;
  layer.rows = shape[layer.kind == Layer::Kind::Product ? 1 : 0];
  layer.columns = weights->num_elements() / layer.rows;
  layer.shares_weights = links.readers(layer.weight).size() > 1;
  if (is_table && (node.integer("axis", 0) != 0 || layer.columns < kShortestRow))
    return std::nullopt;

  if (node.op == "Conv") {
    const std::int64_t groups = node.integer("group", 1);
    if (groups < 1 || layer.rows % groups != 0) return std::nullopt;
    layer.groups = groups;
    layer.taps = layer.columns / shape[1];
  }
  if (node.op == "ConvTranspose") {
    layer.obstacle = "ONNX Runtime has no int8 kernel for it";
  } else if (node.integer("transA", 0) != 0) {
    layer.obstacle = "its input is transposed";
  } else if (is_bias(model, node.input(2), layer.rows)) {
    layer.bias = node.inputs[2];
  } else if (!node.input(2).empty()) {
    layer.obstacle = "its bias is not one constant for each channel";
  }
  const Node* next = links.sole_reader(node.outputs[0]);
  if (node.op == "MatMul" && next != nullptr && next->op == "Add") {
    const std::string& other = next->inputs[next->inputs[0] == node.outputs[0] ? 1 : 0];
    if (is_bias(model, other, layer.rows)) {
      layer.bias = other;
      layer.bias_node = next->name;
    }
  }
  return layer;
}

TensorData transposed(const TensorData& matrix) {
  const Shape& shape = matrix.shape();
  return matrix
      .view(TensorMeta::from_shape_and_strides({shape[1], shape[0]}, {1, shape[1]}, 0,
                                               matrix.dtype()))
      .contiguous();
}

TensorData matrix_of(const Model& model, const Layer& layer) {
  const TensorData& weights = *model.floats(layer.weight);
  if (layer.kind == Layer::Kind::Product) return transposed(weights);
  return weights.view(TensorMeta::from_shape({layer.rows, layer.columns}, DType::F32));
}

std::vector<float> bias_of(const Model& model, const Layer& layer) {
  if (layer.bias.empty()) return std::vector<float>(layer.rows);
  return model.floats(layer.bias)->to_vec<float>();
}

void scale_weights(Model& model, const Layer& layer, std::span<const float> by_row,
                   std::span<const float> by_channel) {
  TensorData weights = *model.floats(layer.weight);
  float* value = weights.as_mut_slice<float>().data();
  const auto factor = [&](std::size_t row, std::size_t channel) {
    return (by_row.empty() ? 1 : by_row[row]) * (by_channel.empty() ? 1 : by_channel[channel]);
  };
  if (layer.kind == Layer::Kind::Product) {
    for (std::size_t column = 0; column < layer.columns; ++column) {
      for (std::size_t row = 0; row < layer.rows; ++row) *value++ *= factor(row, column);
    }
  } else {
    const std::size_t channels = layer.columns / layer.taps;
    for (std::size_t row = 0; row < layer.rows; ++row) {
      const std::size_t first = layer.first_channel(row);
      for (std::size_t channel = first; channel < first + channels; ++channel) {
        for (std::size_t tap = 0; tap < layer.taps; ++tap) *value++ *= factor(row, channel);
      }
    }
  }
  model.constants[layer.weight] = make_constant(std::move(weights));
}

std::vector<float> input_vectors(const Node& node, const Layer& layer, const Shape& weight_shape,
                                 const TensorData& input, std::size_t most, std::size_t seed) {
  if (input.num_elements() == 0) return {};
  const std::span<const float> values = input.as_slice<float>();
  const std::size_t channels = layer.input_channels();
  // A product is a convolution over no axes.
  const std::vector<Sweep> sweeps = sweeps_of(node, weight_shape, input.shape());
  std::size_t plane = 1;
  std::size_t positions = 1;
  for (const Sweep& sweep : sweeps) {
    plane *= sweep.size;
    positions *= sweep.positions;
  }
  const std::size_t total = values.size() / (channels * plane) * positions;
  const std::size_t count = std::min(total, most);
  std::vector<float> vectors(count * channels * layer.taps);
  std::mt19937_64 random(seed);
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t first = i * total / count;
    const std::size_t chosen = first + random() % ((i + 1) * total / count - first);
    const float* image = &values[chosen / positions * channels * plane];
    for (std::size_t tap = 0; tap < layer.taps; ++tap) {
      const std::int64_t offset = offset_of(sweeps, static_cast<std::int64_t>(chosen % positions),
                                            static_cast<std::int64_t>(tap));
      for (std::size_t channel = 0; offset >= 0 && channel < channels; ++channel) {
        vectors[(i * channels + channel) * layer.taps + tap] = image[channel * plane + offset];
      }
    }
  }
  return vectors;
}

}  // namespace bitlathe::onnx
