#include "models/onnx/graph.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "core/text.h"
#include "runtimes/onnx_session.h"

namespace bitlathe::onnx {
namespace {

void keep_needed(Graph& graph, std::set<std::string>& needed) {
  for (const Value& output : graph.outputs) needed.insert(output.name);
  std::vector<Node> kept;
  for (Node& node : std::views::reverse(graph.nodes)) {
    const auto is_needed = [&](const std::string& name) {
      return !name.empty() && needed.contains(name);
    };
    if (std::ranges::none_of(node.outputs, is_needed)) continue;
    needed.insert(node.inputs.begin(), node.inputs.end());
    for (Graph& body : node.bodies) keep_needed(body, needed);
    kept.push_back(std::move(node));
  }
  std::ranges::reverse(kept);
  graph.nodes = std::move(kept);
}

}  // namespace

std::optional<Shape> Value::fixed_shape() const {
  if (!dimensions) return std::nullopt;
  Shape shape;
  for (const Dimension& dimension : *dimensions) {
    if (dimension.size < 0) return std::nullopt;
    shape.push_back(dimension.size);
  }
  return shape;
}

std::string Value::type_text() const {
  if (!dtype) return "not a tensor of numbers";
  if (!dimensions) return fmt::format("{} of any shape", dtype_name(*dtype));
  Names sizes;
  for (const auto& [size, symbol] : *dimensions) {
    sizes.push_back(size >= 0 ? std::to_string(size) : symbol.empty() ? "?" : symbol);
  }
  return fmt::format("{} [{}]", dtype_name(*dtype), fmt::join(sizes, ", "));
}

bool Node::is(std::string_view ops) const { return lists_word(ops, op); }

std::string Model::new_name(const std::string& wanted) {
  std::string name = wanted;
  // Counting on from the number of names finds a free one at once, however often `wanted` is.
  for (std::size_t number = names.size(); !names.insert(name).second; ++number) {
    name = fmt::format("{}_{}", wanted, number);
  }
  return name;
}

std::shared_ptr<const Constant> make_constant(TensorData data) {
  return std::make_shared<Constant>(
      Constant{data.shape(), code_of_dtype(data.dtype()), std::move(data)});
}

std::string Model::add_constant(const std::string& wanted, TensorData data) {
  return add_constant(wanted, make_constant(std::move(data)));
}

std::string Model::add_constant(const std::string& wanted,
                                std::shared_ptr<const Constant> constant) {
  return constants.emplace(new_name(wanted), std::move(constant)).first->first;
}

std::string Model::add_node(Graph& to, const char* op, Names inputs, const std::string& wanted,
                            Node::Attributes attributes) {
  std::string output = new_name(wanted);
  to.nodes.push_back({op, std::move(inputs), {output}, std::move(attributes)});
  return output;
}

const TensorData* Model::floats(const std::string& name) const {
  const auto found = constants.find(name);
  const bool is_f32 = found != constants.end() && found->second->data.dtype() == DType::F32;
  return is_f32 ? &found->second->data : nullptr;
}

Value Model::value(const std::string& name) const {
  const auto found = values.find(name);
  return found != values.end() ? found->second : Value{name};
}

void for_each_graph(Graph& graph, const std::function<void(Graph&)>& visit) {
  visit(graph);
  for (Node& node : graph.nodes) {
    for (Graph& body : node.bodies) for_each_graph(body, visit);
  }
}

void for_each_graph(const Graph& graph, const std::function<void(const Graph&)>& visit) {
  for_each_graph(const_cast<Graph&>(graph), [&](Graph& each) { visit(each); });
}

Links::Links(const Model& model) {
  for_each_graph(model.graph, [&](const Graph& graph) {
    for (const Node& node : graph.nodes) {
      homes_[&node] = &graph;
      for (const std::string& input : node.inputs) readers_[input].push_back(&node);
      for (const std::string& output : node.outputs) producers_[output] = &node;
    }
    for (const Value& output : graph.outputs) readers_[output.name].push_back(nullptr);
  });
  producers_.erase("");
  readers_.erase("");
}

const Node* Links::producer(const std::string& value) const {
  const auto found = producers_.find(value);
  return found != producers_.end() ? found->second : nullptr;
}

const std::vector<const Node*>& Links::readers(const std::string& value) const {
  static const std::vector<const Node*> none;
  const auto found = readers_.find(value);
  return found != readers_.end() ? found->second : none;
}

const Node* Links::sole_reader(const std::string& value) const {
  const std::vector<const Node*>& all = readers(value);
  const Node* maker = producer(value);
  if (all.size() != 1 || all[0] == nullptr || maker == nullptr) return nullptr;
  return homes_.at(all[0]) == homes_.at(maker) ? all[0] : nullptr;
}

void remove_unused(Model& model) {
  std::set<std::string> needed;
  keep_needed(model.graph, needed);
  std::erase_if(model.constants, [&](const auto& entry) { return !needed.contains(entry.first); });
}

Model with_outputs(Model model, const Names& outputs) {
  model.graph.outputs.clear();
  for (const std::string& name : outputs) model.graph.outputs.push_back({name});
  remove_unused(model);
  return model;
}

}  // namespace bitlathe::onnx
