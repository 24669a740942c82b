// ONNX Runtime fuses a node into an integer kernel when DequantizeLinear feeds each of its inputs
// and, for all but Gemm and MatMul, QuantizeLinear takes its output. Layers are quantized for their
// own sake. Other nodes are only where they lie between layers and so save a round trip through
// float; what follows the last layer stays in float.
#include "models/onnx/placement.h"

#include <algorithm>
#include <cmath>
#include <ranges>

namespace bitlathe::onnx {
namespace {

constexpr std::string_view kMovers = "Reshape Transpose Flatten Squeeze Unsqueeze Slice Split";

bool passes_codes(const Node& node) {
  return node.is(kMovers) || (node.op == "MaxPool" && node.outputs.size() == 1) ||
         (node.op == "Resize" && node.attribute<std::string>("mode", "nearest") == "nearest" &&
          node.input(1).empty());
}

bool has_integer_kernel(const Node& node) {
  return node.is("Add Mul Concat Sigmoid LeakyRelu GlobalAveragePool") ||
         (node.op == "AveragePool" && !node.attributes.contains("dilations"));
}

/// Whether it clamps to a range that holds zero, as quantizing to that range does.
bool is_clamp(const Node& node, const Model& model) {
  const auto bound_is = [&](std::size_t input, float side) {
    const TensorData* bound = model.floats(node.input(input));
    return node.input(input).empty() || (bound != nullptr && bound->num_elements() == 1 &&
                                         bound->as_slice<float>()[0] * side >= 0);
  };
  return node.op == "Relu" || (node.op == "Clip" && bound_is(1, -1) && bound_is(2, 1));
}

class Placer {
 public:
  Placer(const Model& model, Form wanted, const Exclusion& exclusion)
      : model_(model), links_(model), wanted_(wanted), exclusion_(exclusion) {}

  Placement place() && {
    for_each_graph(model_.graph, [&](const Graph& graph) {
      narrow_.clear();
      for (const Node& node : graph.nodes) add(node, &graph == &model_.graph);
    });
    if (wanted_ == Form::Static) drop_tails();
    Placement placement;
    for (const Step& step : steps_) {
      if (step.form != Form::Static) continue;
      auto& sources = placement.range_sources;
      for (const std::string& input : step.inputs) sources.try_emplace(input, input);
      for (const std::string& output : step.outputs) {
        sources[output] = step.passes_codes ? sources.at(step.inputs[0]) : output;
      }
    }
    placement.steps = std::move(steps_);
    return placement;
  }

 private:
  void add(const Node& node, bool is_in_main_graph) {
    Step step = {
        .node = node.name, .op = node.op, .form = wanted_, .layer = layer_of(node, model_, links_)};
    if (step.layer) {
      choose_layer_form(step, is_in_main_graph);
    } else if (!continues_region(node)) {
      return;
    }
    if (std::string reason = exclusion_(node, step.layer ? &*step.layer : nullptr);
        !reason.empty()) {
      step.form = Form::Float;
      step.reason = std::move(reason);
    }
    if (step.form == Form::Half && !std::ranges::all_of(data_inputs(node), [&](const auto& name) {
          return fits_half(name);
        })) {
      step.form = Form::Float;
      step.reason = "it has a constant beyond the range of f16";
    }
    if (step.form == Form::Static || step.form == Form::Half) connect(node, step);
    narrow_.insert(step.outputs.begin(), step.outputs.end());
    steps_.push_back(std::move(step));
  }

  void choose_layer_form(Step& step, bool is_in_main_graph) const {
    const Layer& layer = *step.layer;
    if (wanted_ == Form::Half) return;
    if (layer.kind == Layer::Kind::Table || !layer.obstacle.empty()) {
      step.form = Form::Weights;
      step.reason = layer.obstacle;
      return;
    }
    if (layer.kind == Layer::Kind::Held) {
      step.form = wanted_ == Form::Blocks ? Form::Weights : Form::Dynamic;
      if (step.form != wanted_) step.reason = "an LSTM has no kernel in that form";
      return;
    }
    if (wanted_ == Form::Static && !is_in_main_graph) {
      step.form = Form::Dynamic;
      step.reason = "calibration cannot see into a subgraph";
    }
    if (layer.kind == Layer::Kind::Convolution && step.form != Form::Static) {
      step.form = Form::Weights;
      if (step.reason.empty()) step.reason = "a convolution is fast only in static int8";
    }
  }

  /// The inputs that have the type of the output.
  [[nodiscard]] static Names data_inputs(const Node& node) {
    if (passes_codes(node) || node.op == "Gather") return {node.inputs[0]};
    Names inputs = node.inputs;
    std::erase(inputs, "");
    return inputs;
  }

  [[nodiscard]] bool continues_region(const Node& node) const {
    const bool is_half = wanted_ == Form::Half;
    if (!passes_codes(node) && !has_integer_kernel(node) &&
        !(is_half && node.is("Relu Clip Tanh Sub"))) {
      return false;
    }
    return std::ranges::all_of(data_inputs(node), [&](const std::string& input) {
      return narrow_.contains(input) || (is_half && model_.floats(input) != nullptr);
    });
  }

  [[nodiscard]] bool fits_half(const std::string& name) const {
    const TensorData* data = model_.floats(name);
    return data == nullptr || std::ranges::all_of(data->as_slice<float>(), [](float value) {
             return std::abs(value) <= kLargestHalf;
           });
  }

  void connect(const Node& node, Step& step) const {
    const bool is_static = step.form == Form::Static;
    step.inputs = is_static && step.layer ? Names{step.layer->input} : data_inputs(node);
    if (is_static && step.layer && step.layer->kind == Layer::Kind::Product) return;
    step.outputs = node.outputs;
    step.passes_codes = passes_codes(node);
    const Node* next = links_.sole_reader(node.outputs[0]);
    if (is_static && !step.passes_codes && next != nullptr && is_clamp(*next, model_)) {
      step.absorbed = next->name;
      step.outputs = next->outputs;
    }
  }

  void drop_tails() {
    std::set<std::string> needed;
    std::vector<Step> kept;
    for (Step& step : std::views::reverse(steps_)) {
      const auto is_needed = [&](const std::string& name) { return needed.contains(name); };
      if (!step.layer && step.form == Form::Static && std::ranges::none_of(step.outputs, is_needed))
        continue;
      needed.insert(step.inputs.begin(), step.inputs.end());
      kept.push_back(std::move(step));
    }
    std::ranges::reverse(kept);
    steps_ = std::move(kept);
  }

  const Model& model_;
  Links links_;
  Form wanted_;
  const Exclusion& exclusion_;
  std::vector<Step> steps_;
  /// The values of the current graph that steps so far give in the narrow type.
  std::set<std::string> narrow_;
};

}  // namespace

std::string_view form_name(Form form) {
  constexpr std::string_view kNames[] = {"f32",          "static int8",  "dynamic int8",
                                         "int8 weights", "int4 weights", "f16"};
  return kNames[static_cast<int>(form)];
}

Names Placement::ranged_values() const {
  Names names;
  for (const auto& [name, source] : range_sources) {
    if (name == source) names.push_back(name);
  }
  return names;
}

Placement place(const Model& model, Form wanted, const Exclusion& exclusion) {
  return Placer(model, wanted, exclusion).place();
}

}  // namespace bitlathe::onnx
