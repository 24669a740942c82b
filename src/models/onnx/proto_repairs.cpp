#include "models/onnx/proto_repairs.h"

#include <onnx/checker.h>

#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

// Declared here because its header brings the source of every adapter with it.
namespace onnx::version_conversion {
ModelProto ConvertVersion(const ModelProto&, int);  // NOLINT(readability-identifier-naming)
}

namespace bitlathe::onnx {
namespace {

using ::onnx::AttributeProto;
using ::onnx::GraphProto;
using ::onnx::ModelProto;
using ::onnx::NodeProto;
using ::onnx::TensorProto;

constexpr const char* kHiddenDomain = "bitlathe.hidden";

void each_graph(GraphProto& graph, const std::function<void(GraphProto&)>& visit) {
  visit(graph);
  for (NodeProto& node : *graph.mutable_node()) {
    for (AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_g()) each_graph(*attribute.mutable_g(), visit);
    }
  }
}

void each_node(GraphProto& graph, const std::function<void(NodeProto&)>& visit) {
  each_graph(graph, [&](GraphProto& each) { std::ranges::for_each(*each.mutable_node(), visit); });
}

bool has_no_domain(const NodeProto& node) {
  return node.domain().empty() || node.domain() == "ai.onnx";
}

/// Null unless its operator is standard, and not deprecated.
const ::onnx::OpSchema* schema_of(const NodeProto& node, std::int64_t opset) {
  const auto* schema = ::onnx::OpSchemaRegistry::Schema(node.op_type(), static_cast<int>(opset));
  return has_no_domain(node) && schema != nullptr && !schema->Deprecated() ? schema : nullptr;
}

/// For each value of the graph: the index of its node, or -1 if it is given.
std::map<std::string, int> makers_of(const GraphProto& graph) {
  std::map<std::string, int> makers = {{"", -1}};
  for (const auto& input : graph.input()) makers[input.name()] = -1;
  for (const auto& tensor : graph.initializer()) makers[tensor.name()] = -1;
  for (const auto& tensor : graph.sparse_initializer()) makers[tensor.values().name()] = -1;
  for (int i = 0; i < graph.node_size(); ++i) {
    for (const std::string& name : graph.node(i).output()) {
      if (!name.empty() && !makers.emplace(name, i).second)
        throw std::runtime_error("\"" + name + "\" is made twice");
    }
  }
  return makers;
}

/// Gives the values that the graph takes from those around it.
std::set<std::string> sort_and_find_outer(GraphProto& graph) {
  const std::map<std::string, int> makers = makers_of(graph);
  std::set<std::string> outer;
  std::vector<std::vector<int>> needs(graph.node_size());
  for (int i = 0; i < graph.node_size(); ++i) {
    std::set<std::string> names(graph.node(i).input().begin(), graph.node(i).input().end());
    for (AttributeProto& attribute : *graph.mutable_node(i)->mutable_attribute()) {
      if (attribute.has_g()) names.merge(sort_and_find_outer(*attribute.mutable_g()));
    }
    for (const std::string& name : names) {
      if (!makers.contains(name)) {
        outer.insert(name);
      } else if (makers.at(name) >= 0) {
        needs[i].push_back(makers.at(name));
      }
    }
  }
  for (const auto& output : graph.output()) {
    if (!makers.contains(output.name())) outer.insert(output.name());
  }

  enum class State : std::uint8_t { New, Waiting, Placed };
  std::vector<State> states(needs.size());
  GraphProto sorted;
  for (int first = 0; first < graph.node_size(); ++first) {
    for (std::vector<int> path = {first}; states[first] != State::Placed;) {
      const int node = path.back();
      if (needs[node].empty()) {
        states[node] = State::Placed;
        sorted.add_node()->Swap(graph.mutable_node(node));
        path.pop_back();
        continue;
      }
      states[node] = State::Waiting;
      const int next = needs[node].back();
      needs[node].pop_back();
      if (states[next] == State::Waiting)
        throw std::runtime_error("a " + graph.node(next).op_type() + " node needs its own result");
      if (states[next] == State::New) path.push_back(next);
    }
  }
  graph.mutable_node()->Swap(sorted.mutable_node());
  return outer;
}

void add_cast(GraphProto& graph, const std::string& from, const std::string& to, int type) {
  NodeProto& cast = *graph.add_node();
  cast.set_op_type("Cast");
  cast.add_input(from);
  cast.add_output(to);
  AttributeProto& attribute = *cast.add_attribute();
  attribute.set_name("to");
  attribute.set_type(AttributeProto::INT);
  attribute.set_i(type);
}

}  // namespace

void sort_nodes(GraphProto& graph) {
  if (const std::set<std::string> unknown = sort_and_find_outer(graph); !unknown.empty())
    throw std::runtime_error("nothing makes the value \"" + *unknown.begin() + "\"");
}

bool check_nodes(const ModelProto& model, std::int64_t opset) {
  try {
    ::onnx::checker::check_model(model);
    return true;
  } catch (const ::onnx::checker::ValidationError&) {
    each_node(const_cast<GraphProto&>(model.graph()), [&](const NodeProto& node) {
      if (const auto* schema = schema_of(node, opset)) {
        schema->Verify(node);
      } else if (node.output_size() == 0 ||
                 (has_no_domain(node) && (opset < 7 || node.input_size() == 0))) {
        throw;
      }
    });
    return false;
  }
}

void raise_opset(ModelProto& model, std::int64_t from, std::int64_t to) {
  each_node(*model.mutable_graph(), [&](NodeProto& node) {
    if (has_no_domain(node) && schema_of(node, from) == nullptr) node.set_domain(kHiddenDomain);
  });
  model = ::onnx::version_conversion::ConvertVersion(model, static_cast<int>(to));
  each_node(*model.mutable_graph(), [](NodeProto& node) {
    if (node.domain() == kHiddenDomain) node.clear_domain();
  });
}

void compute_in_f32(GraphProto& graph, int type) {
  const auto has_type = [&](const auto& info) {
    return info.type().tensor_type().elem_type() == type;
  };
  std::set<std::string> given;
  for (const auto& tensor : graph.initializer()) given.insert(tensor.name());
  std::map<std::string, std::string> inner_names;
  GraphProto casts;
  for (const auto& input : graph.input()) {
    if (!has_type(input) || !given.insert(input.name()).second) continue;
    inner_names[input.name()] = input.name() + "/f32";
    add_cast(casts, input.name(), inner_names[input.name()], TensorProto::FLOAT);
  }
  for (const auto& output : graph.output()) {
    if (!has_type(output) || !given.insert(output.name()).second) continue;
    inner_names[output.name()] = output.name() + "/f32";
    add_cast(casts, inner_names[output.name()], output.name(), type);
  }
  const auto rename = [&](std::string& name) {
    if (const auto found = inner_names.find(name); found != inner_names.end()) name = found->second;
  };
  each_graph(graph, [&](GraphProto& each) {
    each.clear_value_info();
    for (auto* list : {each.mutable_input(), each.mutable_output()}) {
      for (auto& info : *list) {
        if (&each == &graph && inner_names.contains(info.name())) continue;
        rename(*info.mutable_name());
        if (has_type(info))
          info.mutable_type()->mutable_tensor_type()->set_elem_type(TensorProto::FLOAT);
      }
    }
  });
  each_node(graph, [&](NodeProto& node) {
    std::ranges::for_each(*node.mutable_input(), rename);
    std::ranges::for_each(*node.mutable_output(), rename);
    for (AttributeProto& it : *node.mutable_attribute()) {
      if ((it.name() == "to" || it.name() == "dtype") && it.i() == type)
        it.set_i(TensorProto::FLOAT);
    }
  });
  graph.mutable_node()->MergeFrom(casts.node());
  sort_nodes(graph);
}

}  // namespace bitlathe::onnx
