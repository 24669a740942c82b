#include "models/onnx/prepare.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "core/sizes.h"
#include "models/onnx/layer.h"
#include "models/onnx/model_file.h"

namespace bitlathe::onnx {
namespace {

/// A constant that is spread out of a smaller one is stored only up to this many elements.
constexpr std::size_t kMostSpreadElements = 4096;

void bypass_copies(Model& model) {
  std::map<std::string, std::string> sources;
  for_each_graph(model.graph, [&](Graph& graph) {
    for (Node& node : graph.nodes) {
      for (std::string& input : node.inputs) {
        if (const auto found = sources.find(input); found != sources.end()) input = found->second;
      }
      const bool is_inference = node.op == "Dropout" && node.input(2).empty();
      if (node.op == "Identity" || is_inference) sources[node.outputs[0]] = node.inputs[0];
    }
  });
}

bool is_foldable(const Node& node, const Model& model, const Links& links) {
  if (!node.bodies.empty() || node.op.find('.') != std::string::npos ||
      node.op.starts_with("Random") || node.is("Bernoulli Multinomial Dropout")) {
    return false;
  }
  const auto elements_of = [&](const std::string& name) -> std::optional<double> {
    const std::optional<Shape> shape = model.value(name).fixed_shape();
    return shape ? std::optional<double>(saturating_product(*shape)) : std::nullopt;
  };
  // A result that is larger than its inputs, such as a mask, would make the file grow.
  const bool spreads = node.is("ConstantOfShape Expand Tile Range EyeLike OneHot Trilu");
  double given = node.op == "Constant" ? INFINITY : 0;
  for (const std::string& input : node.inputs)
    given += spreads || input.empty() ? 0 : elements_of(input).value_or(INFINITY);
  return std::ranges::all_of(node.outputs, [&](const std::string& output) {
    const std::optional<double> elements = elements_of(output);
    return model.value(output).dtype && std::ranges::count(links.readers(output), nullptr) == 0 &&
           (elements ? *elements <= std::max<double>(given, kMostSpreadElements) : !spreads);
  });
}

void fold_constants(Model& model, const Context& context) {
  const Links links(model);
  Model folded = {
      .graph = {.rest = model.graph.rest}, .constants = model.constants, .rest = model.rest};
  std::set<std::string> known;
  const auto is_known = [&](const std::string& name) {
    return name.empty() || known.contains(name) || model.constants.contains(name);
  };
  // A branch that is never taken may hold nodes that cannot run. Those that bring weights into
  // shape always can.
  for_each_graph(std::as_const(model.graph), [&](const Graph& graph) {
    for (const Node& node : graph.nodes) {
      if (&graph != &model.graph && !node.is("Constant Transpose Cast Reshape Unsqueeze")) continue;
      if (!std::ranges::all_of(node.inputs, is_known) || !is_foldable(node, model, links)) continue;
      known.insert(node.outputs.begin(), node.outputs.end());
      folded.graph.nodes.push_back(node);
    }
  });
  const auto is_folded = [&](const Node& node) {
    return !node.outputs.empty() && known.contains(node.outputs[0]);
  };
  Names wanted;
  std::ranges::copy_if(known, std::back_inserter(wanted), [&](const std::string& name) {
    return !std::ranges::all_of(links.readers(name),
                                [&](const Node* node) { return is_folded(*node); });
  });
  if (wanted.empty()) return;
  folded = with_outputs(std::move(folded), wanted);
  const std::vector<TensorData> results = Session(image_of(folded), context).run({}, wanted);
  for (std::size_t i = 0; i < wanted.size(); ++i)
    model.constants[wanted[i]] = make_constant(results[i]);
  for_each_graph(model.graph, [&](Graph& graph) { std::erase_if(graph.nodes, is_folded); });
}

/// One value for each channel, if `name` is a constant that varies along no other axis of a tensor
/// that has the channels `from_end` axes before its last.
std::vector<float> by_channel(const Model& model, const std::string& name, std::size_t channels,
                              std::size_t rank, std::size_t from_end) {
  const TensorData* data = model.floats(name);
  if (data == nullptr || data->shape().size() > rank) return {};
  const Shape& shape = data->shape();
  std::vector<float> values = data->to_vec<float>();
  if (values.size() == 1)
    values.resize(channels, float{values[0]});
  else if (shape.size() <= from_end || shape[shape.size() - 1 - from_end] != channels)
    return {};
  return values.size() == channels ? values : std::vector<float>();
}

void normalize_gemms(Model& model) {
  std::map<std::tuple<std::string, bool, float>, std::string> copies;
  for_each_graph(model.graph, [&](Graph& graph) {
    for (Node& node : graph.nodes) {
      const TensorData* weights = node.op == "Gemm" ? model.floats(node.inputs[1]) : nullptr;
      if (weights == nullptr || weights->shape().size() != 2) continue;
      const bool flip = node.integer("transB", 0) != 0;
      const float alpha = node.attribute("alpha", 1.0F);
      const std::size_t outputs = weights->shape()[flip ? 0 : 1];
      std::string& copy = copies[{node.inputs[1], flip, alpha}];
      if (copy.empty() && (flip || alpha != 1)) {
        TensorData changed = flip ? transposed(*weights) : *weights;
        for (float& value : changed.as_mut_slice<float>()) value *= alpha;
        copy = model.add_constant(node.inputs[1] + "_t", std::move(changed));
      }
      if (!copy.empty()) node.inputs[1] = copy;
      node.attributes.erase("transB");
      node.attributes.erase("alpha");
      std::vector<float> bias = by_channel(model, node.input(2), outputs, 2, 0);
      if (!bias.empty()) {
        for (float& value : bias) value *= node.attribute("beta", 1.0F);
        node.inputs[2] = model.add_constant(node.inputs[2], TensorData(bias, {outputs}));
      }
      if (node.input(2).empty() || !bias.empty()) node.attributes.erase("beta");
    }
  });
}

/// A bias that follows is folded in later.
void make_gemms_of_matrices(Model& model) {
  const Links links(model);
  for_each_graph(model.graph, [&](Graph& graph) {
    for (Node& node : graph.nodes) {
      if (node.op != "MatMul" || !layer_of(node, model, links)) continue;
      const Value input = model.value(node.inputs[0]);
      if (input.dimensions && input.dimensions->size() == 2) node.op = "Gemm";
    }
  });
}

/// ONNX Runtime would make these Gemms itself, with a float bias, and then run them in float.
void make_gemms_of_fixed_shapes(Model& model) {
  std::map<std::string, Layer> biased;
  const Links links(model);
  for_each_graph(std::as_const(model.graph), [&](const Graph& graph) {
    for (const Node& node : graph.nodes) {
      const std::optional<Layer> layer =
          node.op == "MatMul" ? layer_of(node, model, links) : std::nullopt;
      if (layer && !layer->bias.empty()) biased.emplace(layer->bias_node, *layer);
    }
  });
  for_each_graph(model.graph, [&](Graph& graph) {
    for (Node& node : std::exchange(graph.nodes, {})) {
      const auto found = biased.find(node.name);
      const Value input = found != biased.end() ? model.value(found->second.input) : Value{};
      const std::optional<Shape> shape = input.fixed_shape();
      if (!shape || shape->empty()) {
        graph.nodes.push_back(std::move(node));
        continue;
      }
      const Layer& layer = found->second;
      Node gemm = {"Gemm", {layer.input, layer.weight, layer.bias}, node.outputs, {}, layer.node};
      const auto reshape = [&](const std::string& from, const std::string& to, Integers sizes) {
        const Shape length = {sizes.size()};
        const std::string target =
            model.add_constant(to + "_shape", TensorData(std::move(sizes), length));
        graph.nodes.push_back(
            {"Reshape", {from, target}, {to}, {}, model.new_name(to + "_reshape")});
      };
      gemm.inputs[0] = model.new_name(layer.input + "_rows");
      gemm.outputs[0] = model.new_name(node.outputs[0] + "_rows");
      reshape(layer.input, gemm.inputs[0], {-1, static_cast<std::int64_t>(layer.columns)});
      graph.nodes.push_back(gemm);
      Integers sizes(shape->begin(), shape->end());
      sizes.back() = static_cast<std::int64_t>(layer.rows);
      reshape(gemm.outputs[0], node.outputs[0], std::move(sizes));
    }
  });
}

/// y = scale * x + shift, for each channel.
struct Affine {
  std::vector<float> scale;
  std::vector<float> shift;
};

std::optional<Affine> affine_of(const Node& node, const std::string& input, const Layer& layer,
                                const Model& model) {
  const std::size_t channels = layer.rows;
  Affine affine = {std::vector<float>(channels, 1), std::vector<float>(channels)};
  if (node.is("Add Mul")) {
    const std::size_t rank = model.floats(layer.weight)->shape().size();
    std::vector<float>& part = node.op == "Add" ? affine.shift : affine.scale;
    part =
        by_channel(model, node.inputs[node.inputs[0] == input ? 1 : 0], channels, rank, rank - 2);
    const bool is_finite = std::ranges::all_of(part, [](float x) { return std::isfinite(x); });
    return part.empty() || !is_finite ? std::nullopt : std::optional(affine);
  }
  if (node.op != "BatchNormalization" || node.outputs.size() != 1 ||
      node.integer("training_mode", 0) != 0) {
    return std::nullopt;
  }
  std::vector<float> parts[4];
  for (std::size_t i = 0; i < 4; ++i) {
    parts[i] = by_channel(model, node.inputs[i + 1], channels, 1, 0);
    if (parts[i].empty()) return std::nullopt;
  }
  const auto& [gain, offset, mean, variance] = parts;
  for (std::size_t c = 0; c < channels; ++c) {
    affine.scale[c] = gain[c] / std::sqrt(variance[c] + node.attribute("epsilon", 1e-5F));
    affine.shift[c] = offset[c] - mean[c] * affine.scale[c];
  }
  return affine;
}

void fold_affine_nodes(Model& model) {
  const Links links(model);
  std::set<std::string> folded;
  for_each_graph(model.graph, [&](Graph& graph) {
    for (Node& node : graph.nodes) {
      while (node.is("Conv Gemm")) {
        const std::optional<Layer> layer = layer_of(node, model, links);
        const Node* next = links.sole_reader(node.outputs[0]);
        if (!layer || !layer->obstacle.empty() || next == nullptr) break;
        const std::optional<Affine> affine = affine_of(*next, node.outputs[0], *layer, model);
        if (!affine) break;
        if (next->op != "Add") {
          // Better a node more than a copy of shared weights.
          if (layer->shares_weights) break;
          scale_weights(model, *layer, affine->scale, {});
        }
        std::vector<float> bias = bias_of(model, *layer);
        for (std::size_t c = 0; c < bias.size(); ++c)
          bias[c] = bias[c] * affine->scale[c] + affine->shift[c];
        node.inputs.resize(3);
        node.inputs[2] =
            model.add_constant(layer->weight + "_bias", TensorData(std::move(bias), {layer->rows}));
        node.outputs = next->outputs;
        folded.insert(next->name);
      }
    }
  });
  for_each_graph(model.graph, [&](Graph& graph) {
    std::erase_if(graph.nodes, [&](const Node& node) { return folded.contains(node.name); });
  });
}

void hold_other_weights(Model& model) {
  std::set<std::string> layers;
  const Links links(model);
  for_each_graph(std::as_const(model.graph), [&](const Graph& graph) {
    for (const Node& node : graph.nodes) {
      if (layer_of(node, model, links)) layers.insert(node.name);
    }
  });
  for_each_graph(model.graph, [&](Graph& graph) {
    for (Node& node : std::exchange(graph.nodes, {})) {
      for (std::size_t i = 0; i < node.inputs.size() && !layers.contains(node.name); ++i) {
        std::string& input = node.inputs[i];
        if (!can_be_held(node, i, model.floats(input))) continue;
        const std::string name = model.new_name(node.name + "/" + input);
        const std::string held = model.add_node(graph, "Identity", {input}, input + "_held");
        input = held;
        graph.nodes.back().name = name;
      }
      graph.nodes.push_back(std::move(node));
    }
  });
}

}  // namespace

void prepare(Model& model, const Context& context) {
  bypass_copies(model);
  remove_unused(model);
  fold_constants(model, context);
  for (const auto pass : {normalize_gemms, make_gemms_of_matrices, make_gemms_of_fixed_shapes,
                          fold_affine_nodes, hold_other_weights}) {
    pass(model);
    remove_unused(model);
  }
}

}  // namespace bitlathe::onnx
