// Every value keeps its name and its float type, so readers that are not rewritten need no change,
// and any set of steps can be left out.
#include "models/onnx/rewrite.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "runtimes/onnx_session.h"

namespace bitlathe::onnx {
namespace {

constexpr double kLargestBiasCode = 1 << 30;

using Attributes = Node::Attributes;

class Rewriter {
 public:
  Rewriter(const Model& model, const Placement& placement, const LayerWeights& weights,
           const ValueParams& params, const std::set<std::string>& in_float)
      : model_(model), placement_(placement), weights_(weights), params_(params) {
    for (const Step& step : placement.steps) {
      if (step.form != Form::Float && !in_float.contains(step.node)) steps_[step.node] = &step;
    }
  }

  Model rewrite() && {
    for_each_graph(model_.graph, [&](Graph& graph) {
      graph_ = &graph;
      narrowed_.clear();
      for (Node& node : std::exchange(graph.nodes, {})) add(std::move(node));
    });
    remove_unused(model_);
    return std::move(model_);
  }

 private:
  void add(Node node) {
    if (absorbed_.contains(node.name)) return;
    if (const auto found = new_biases_.find(node.name); found != new_biases_.end()) {
      std::ranges::replace(node.inputs, found->second.first, found->second.second);
    }
    const Step* step = steps_.contains(node.name) ? steps_.at(node.name) : nullptr;
    if (step != nullptr && step->passes_codes && !narrowed_.contains(step->inputs[0]))
      step = nullptr;
    if (held_for_lstm_.contains(node.input(1)) && held_for_lstm_.contains(node.input(2)))
      return add_dynamic_lstm(std::move(node));
    if (step != nullptr && step->layer && step->layer->kind == Layer::Kind::Held &&
        step->form != Form::Half)
      return add_held(node, *step);
    switch (step != nullptr ? step->form : Form::Float) {
      case Form::Static:
        return add_static(std::move(node), *step);
      case Form::Dynamic:
        return add_dynamic(node, *step->layer);
      case Form::Blocks:
        return add_blocks(node, *step->layer);
      case Form::Half:
        return add_half(std::move(node), *step);
      case Form::Weights:
        return add_weights(std::move(node), *step->layer);
      case Form::Float:
        return add_float(std::move(node));
    }
  }

  /// Returns its output, which is named after `wanted`.
  std::string emit(const char* op, Names inputs, const std::string& wanted,
                   Attributes attributes = {}) {
    return model_.add_node(*graph_, op, std::move(inputs), wanted, std::move(attributes));
  }

  static Attributes cast_to(DType dtype) { return {{"to", std::int64_t{code_of_dtype(dtype)}}}; }

  /// Equal constants are stored once.
  std::string constant(const std::string& wanted, const TensorData& data) {
    const std::span<const std::byte> bytes = data.as_bytes();
    std::string& name = interned_[{
        data.dtype(), data.shape(), {reinterpret_cast<const char*>(bytes.data()), bytes.size()}}];
    if (name.empty()) name = model_.add_constant(wanted, data);
    return name;
  }

  std::string codes_of(const Layer& layer) {
    const std::shared_ptr<const Constant>& codes = weights_.at(layer.node)->codes;
    std::string& name = code_names_[codes.get()];
    if (name.empty()) name = model_.add_constant(layer.weight + "_q", codes);
    return name;
  }

  /// With `ones` axes of size 1 after their own.
  std::string scales_of(const Layer& layer, std::size_t ones = 0) {
    const TensorData& scales = weights_.at(layer.node)->scales;
    Shape shape = scales.shape();
    shape.resize(shape.size() + ones, 1);
    return constant(layer.weight + "_s", scales.view(TensorMeta::from_shape(shape, DType::F32)));
  }

  [[nodiscard]] const QuantizationParams& params_of(const std::string& value) const {
    return params_.at(placement_.range_sources.at(value));
  }

  /// Quantizes `from` with the parameters of `value`, and restores it as `to`.
  void add_pair(const std::string& value, const std::string& from, const std::string& to) {
    const QuantizationParams& params = params_of(value);
    const auto zero_point =
        static_cast<std::uint8_t>(params.zero_points.empty() ? 0 : params.zero_points[0]);
    const std::string scale = constant(value + "_s", TensorData({params.scales[0]}, {}));
    const std::string zero = constant("zero_point", TensorData({zero_point}, {}));
    const std::string codes = emit("QuantizeLinear", {from, scale, zero}, value + "_q");
    graph_->nodes.push_back({"DequantizeLinear", {codes, scale, zero}, {to}});
    narrowed_[value] = to;
    restored_.insert(to);
  }

  void add_static(Node node, const Step& step) {
    for (std::size_t i = 0; i < step.inputs.size(); ++i) {
      const std::string& input = step.inputs[i];
      if (!narrowed_.contains(input)) add_pair(input, input, model_.new_name(input + "_dq"));
      node.inputs[i] = narrowed_.at(input);
    }
    if (step.layer) add_static_parameters(node, *step.layer);
    absorbed_.insert(step.absorbed);
    for (std::size_t i = 0; i < step.outputs.size(); ++i) {
      node.outputs[i] = model_.new_name(step.outputs[i] + "_f");
    }
    graph_->nodes.push_back(node);
    for (std::size_t i = 0; i < step.outputs.size(); ++i) {
      add_pair(step.outputs[i], node.outputs[i], step.outputs[i]);
    }
  }

  void add_static_parameters(Node& node, const Layer& layer) {
    const RoundedWeights& rounded = *weights_.at(layer.node);
    const std::int64_t axis = layer.kind == Layer::Kind::Product ? 1 : 0;
    const std::string zeros = constant("zeros", TensorData::zeros<std::int8_t>({layer.rows}));
    node.inputs[1] = emit("DequantizeLinear", {codes_of(layer), scales_of(layer), zeros},
                          layer.weight + "_dq", {{"axis", axis}});

    std::vector<float> bias = bias_of(model_, layer);
    std::ranges::transform(bias, rounded.bias_correction, bias.begin(), std::plus());
    const std::string name = layer.bias.empty() ? layer.weight + "_bias" : layer.bias;
    if (node.op == "MatMul") {
      if (!layer.bias.empty()) {
        new_biases_[layer.bias_node] = {layer.bias, constant(name, TensorData(bias, {layer.rows}))};
      }
      return;
    }
    std::vector<float> scales = rounded.scales.to_vec<float>();
    std::vector<std::int32_t> codes(layer.rows);
    for (std::size_t row = 0; row < layer.rows; ++row) {
      scales[row] *= params_of(layer.input).scales[0];
      const double code = std::nearbyint(double{bias[row]} / scales[row]);
      codes[row] = static_cast<std::int32_t>(std::clamp<double>(code, -INT32_MAX, INT32_MAX));
    }
    node.inputs.resize(3);
    node.inputs[2] = emit("DequantizeLinear",
                          {constant(name + "_q", TensorData(codes, {layer.rows})),
                           constant(name + "_s", TensorData(scales, {layer.rows}))},
                          name + "_dq", {{"axis", std::int64_t{0}}});
  }

  /// Makes the last node's output that of `node`, with the bias of a Gemm.
  void finish_product(const Node& node) {
    if (!node.input(2).empty())
      emit("Add", {graph_->nodes.back().outputs[0], node.inputs[2]}, node.name);
    graph_->nodes.back().outputs = node.outputs;
    graph_->nodes.back().name = node.name;
  }

  void add_dynamic(const Node& node, const Layer& layer) {
    if (!dynamic_inputs_.contains({graph_, layer.input})) {
      const Names parts = {model_.new_name(layer.input + "_q"), model_.new_name(layer.input + "_s"),
                           model_.new_name(layer.input + "_z")};
      graph_->nodes.push_back({"DynamicQuantizeLinear", {layer.input}, parts});
      dynamic_inputs_[{graph_, layer.input}] = parts;
    }
    const Names& input = dynamic_inputs_.at({graph_, layer.input});
    const std::string& name = node.outputs[0];
    const std::string zero = constant("zero", TensorData::zeros<std::int8_t>({}));
    const std::string scales = emit("Mul", {input[1], scales_of(layer)}, name + "_s");
    const std::string sums =
        emit("MatMulInteger", {input[0], codes_of(layer), input[2], zero}, name + "_i");
    emit("Mul", {emit("Cast", {sums}, name + "_f", cast_to(DType::F32)), scales}, name);
    finish_product(node);
  }

  void add_blocks(const Node& node, const Layer& layer) {
    const auto block = static_cast<std::int64_t>(weights_.at(layer.node)->block_size);
    const std::string weights =
        emit("DequantizeLinear", {codes_of(layer), scales_of(layer)}, layer.weight + "_dq",
             {{"axis", std::int64_t{0}}, {"block_size", block}});
    emit("MatMul", {layer.input, weights}, node.outputs[0]);
    finish_product(node);
  }

  /// Runtimes fold a Cast and a Mul of constants when they load a model. They would run a
  /// DequantizeLinear each time.
  void add_weights(Node node, const Layer& layer) {
    const std::size_t rank = model_.floats(layer.weight)->shape().size();
    std::string codes = codes_of(layer);
    std::string scales = scales_of(layer, layer.kind == Layer::Kind::Product ? 0 : rank - 1);
    if (layer.kind == Layer::Kind::Table) {
      codes = emit("Gather", {codes, layer.input}, node.outputs[0] + "_q");
      scales = emit("Gather", {scales, layer.input}, node.outputs[0] + "_s");
    }
    node.inputs[1] =
        emit("Mul", {emit("Cast", {codes}, layer.weight + "_f", cast_to(DType::F32)), scales},
             layer.weight + "_dq");
    if (layer.kind == Layer::Kind::Table) return finish_product(node);
    add_float(std::move(node));
  }

  /// If an LSTM takes the codes themselves, these nodes go unused.
  void add_held(const Node& node, const Step& step) {
    const Layer& layer = *step.layer;
    Shape shape = model_.floats(layer.weight)->shape();
    shape.back() = 1;
    const TensorData scales =
        weights_.at(layer.node)->scales.view(TensorMeta::from_shape(shape, DType::F32));
    const std::string floats =
        emit("Cast", {codes_of(layer)}, layer.weight + "_f", cast_to(DType::F32));
    emit("Mul", {floats, constant(layer.weight + "_s", scales)}, layer.weight + "_dq");
    finish_product(node);
    if (step.form == Form::Dynamic) held_for_lstm_[node.outputs[0]] = &layer;
  }

  /// It has each matrix as [directions, inputs, gates], and their scales and zero points last.
  void add_dynamic_lstm(Node node) {
    node.op = "com.microsoft.DynamicQuantizeLSTM";
    node.attributes.erase("layout");
    node.inputs.resize(8);
    for (const std::size_t i : {1, 2}) {
      const Layer& layer = *held_for_lstm_.at(node.inputs[i]);
      const RoundedWeights& rounded = *weights_.at(layer.node);
      const Shape& size = rounded.codes->shape;
      const TensorMeta swapped = TensorMeta::from_shape_and_strides(
          {size[0], size[2], size[1]}, {size[1] * size[2], 1, size[2]}, 0, DType::I8);
      const Shape gates = {size[0], size[1]};
      node.inputs[i] =
          constant(layer.weight + "_q", rounded.codes->data.view(swapped).contiguous());
      node.inputs.push_back(constant(
          layer.weight + "_s", rounded.scales.view(TensorMeta::from_shape(gates, DType::F32))));
      node.inputs.push_back(constant("zeros", TensorData::zeros<std::int8_t>(gates)));
    }
    graph_->nodes.push_back(std::move(node));
  }

  void add_half(Node node, const Step& step) {
    for (std::string& input :
         std::span(node.inputs)
             .first(step.passes_codes || node.op == "Gather" ? 1 : node.inputs.size())) {
      if (input.empty()) continue;
      const TensorData* data = model_.floats(input);
      std::string& half = data != nullptr ? half_constants_[input] : narrowed_[input];
      if (half.empty()) {
        half = data != nullptr
                   ? model_.add_constant(input + "_f16", data->convert_dtype(DType::F16))
                   : emit("Cast", {input}, input + "_f16", cast_to(DType::F16));
      }
      input = half;
    }
    for (std::string& output : node.outputs) {
      std::string& half = narrowed_[output];
      half = model_.new_name(output + "_f16");
      output = half;
    }
    graph_->nodes.push_back(std::move(node));
    for (const std::string& output : step.outputs) {
      graph_->nodes.push_back({"Cast", {narrowed_.at(output)}, {output}, cast_to(DType::F32)});
    }
  }

  /// ONNX Runtime quantizes a float layer that it finds between DequantizeLinear and
  /// QuantizeLinear, also across nodes that move data. A Sum of one input hides the first.
  void add_float(Node node) {
    if (restored_.contains(node.input(0))) {
      if (node.is("Conv ConvTranspose Gemm")) {
        node.inputs[0] = emit("Sum", {node.inputs[0]}, node.name + "_input");
      } else if (node.is("MaxPool Reshape Transpose Squeeze Unsqueeze Slice")) {
        restored_.insert(node.outputs[0]);
      }
    }
    graph_->nodes.push_back(std::move(node));
  }

  Model model_;
  const Placement& placement_;
  const LayerWeights& weights_;
  const ValueParams& params_;
  std::map<std::string, const Step*> steps_;
  Graph* graph_ = nullptr;
  /// In the current graph: what stands for each value that has been through uint8 or f16.
  std::map<std::string, std::string> narrowed_;
  /// The outputs of DequantizeLinear.
  std::set<std::string> restored_;
  std::set<std::string> absorbed_;
  std::map<std::string, const Layer*> held_for_lstm_;
  /// For an Add, its bias and the corrected one.
  std::map<std::string, std::pair<std::string, std::string>> new_biases_;
  std::map<std::pair<const Graph*, std::string>, Names> dynamic_inputs_;
  std::map<std::tuple<DType, Shape, std::string>, std::string> interned_;
  std::map<const Constant*, std::string> code_names_;
  std::map<std::string, std::string> half_constants_;
};

}  // namespace

Model rewrite(const Model& model, const Placement& placement, const LayerWeights& weights,
              const ValueParams& params, const std::set<std::string>& in_float) {
  return Rewriter(model, placement, weights, params, in_float).rewrite();
}

std::vector<float> least_weight_scales(std::span<const float> bias, float input_scale) {
  std::vector<float> scales;
  for (const float value : bias) {
    // The bias's own scale must not underflow either.
    const double least = std::max<double>(std::abs(value) / kLargestBiasCode, 1e6 * FLT_MIN);
    scales.push_back(static_cast<float>(std::min<double>(least / input_scale, FLT_MAX)));
  }
  return scales;
}

}  // namespace bitlathe::onnx
