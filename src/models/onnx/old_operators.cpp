#include "models/onnx/old_operators.h"

#include <algorithm>
#include <utility>

namespace bitlathe::onnx {
namespace {

/// Until opset 11, a position was simply divided by the scale. The nearest value was the one above
/// on an axis that shrinks, and the one below on any other.
void keep_sampling_grid(Node& node, Model& model, Graph& graph) {
  node.attributes["coordinate_transformation_mode"] = std::string("asymmetric");
  node.attributes["nearest_mode"] = std::string("floor");
  const TensorData* known = model.floats(node.input(2));
  // Before opset 10 it was Upsample, which cannot shrink.
  const bool may_shrink =
      model.original_opset == 10 &&
      (known == nullptr ||
       std::ranges::any_of(known->as_slice<float>(), [](float it) { return it < 1; }));
  if (!may_shrink || node.attribute<std::string>("mode", "nearest") != "nearest") return;

  // A node now has one rule for all axes, so another one shrinks first.
  const std::string one =
      model.add_constant(node.name + "_one", TensorData(std::vector<float>{1}, {1}));
  const auto scales = [&](const char* bound) {
    return model.add_node(graph, bound, {node.input(2), one}, node.input(2) + "_" + bound);
  };
  Node::Attributes upwards = node.attributes;
  upwards["nearest_mode"] = std::string("ceil");
  node.inputs[0] = model.add_node(graph, "Resize", {node.input(0), node.input(1), scales("Min")},
                                  node.input(0) + "_shrunk", std::move(upwards));
  node.inputs[2] = scales("Max");
}

/// Until opset 13, it took all the axes from `axis` on as one.
void flatten_hardmax(Node& node, Model& model, Graph& graph) {
  const std::string input = node.inputs[0];
  const std::string rows = model.add_node(graph, "Flatten", {input}, input + "_rows",
                                          {{"axis", node.integer("axis", 1)}});
  node.inputs = {model.add_node(graph, "Hardmax", {rows}, input + "_largest"),
                 model.add_node(graph, "Shape", {input}, input + "_shape")};
  node.op = "Reshape";
  node.attributes.clear();
}

/// Until opset 21, the scale and the bias had a value for each group, and not for each channel.
void spread_over_channels(Node& node, Model& model, Graph& graph) {
  const auto list = [&](std::int64_t value) {
    return model.add_constant(node.name + "_size", TensorData(Integers{value}, {1}));
  };
  const auto add = [&](const char* op, Names inputs, Node::Attributes attributes = {}) {
    return model.add_node(graph, op, std::move(inputs), node.name + "_" + op,
                          std::move(attributes));
  };
  const std::string channels = add("Gather", {add("Shape", {node.input(0)}), list(1)});
  const std::string each = add("Div", {channels, list(node.integer("num_groups", 1))});
  for (std::size_t i = 1; i < node.inputs.size(); ++i) {
    const std::string column = add("Unsqueeze", {node.inputs[i], list(1)});
    node.inputs[i] = add("Reshape", {add("Expand", {column, each}), list(-1)});
  }
}

}  // namespace

void keep_old_meanings(Model& model, std::int64_t opset) {
  const auto has_passed = [&](std::int64_t change) {
    return model.original_opset < change && change <= opset;
  };
  for_each_graph(model.graph, [&](Graph& graph) {
    for (Node& node : std::exchange(graph.nodes, {})) {
      if (node.op == "Resize" && has_passed(11)) keep_sampling_grid(node, model, graph);
      if (node.op == "Hardmax" && has_passed(13)) flatten_hardmax(node, model, graph);
      if (node.op == "GroupNormalization" && has_passed(21))
        spread_over_channels(node, model, graph);
      graph.nodes.push_back(std::move(node));
    }
  });
}

}  // namespace bitlathe::onnx
