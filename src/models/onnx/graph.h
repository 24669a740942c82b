// An ONNX model as plain values, so that only its reader and writer see protobuf. Each `rest` is
// the serialized message with whatever is not spelled out here, and is written back as it came.
// Names are unique in the whole model, subgraphs included, and copies share their constants.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "bitlathe/tensor_data.h"

namespace bitlathe::onnx {

using Names = std::vector<std::string>;
using Integers = std::vector<std::int64_t>;

struct Constant {
  Shape shape;
  /// TensorProto.DataType.
  int type;
  /// Contiguous. For a type that is no plain number, such as int4, its bytes as U8.
  TensorData data;
};

struct Dimension {
  /// Negative if it varies.
  std::int64_t size = -1;
  std::string name = {};
};

/// What is declared or inferred of a value.
struct Value {
  std::string name;
  /// Empty unless it is a tensor of plain numbers.
  std::optional<DType> dtype = {};
  std::optional<std::vector<Dimension>> dimensions = {};
  std::string rest = {};

  /// If every dimension is known.
  [[nodiscard]] std::optional<Shape> fixed_shape() const;
  /// Such as "f32 [batch, 3, 224, 224]".
  [[nodiscard]] std::string type_text() const;
};

/// A template only because graphs and nodes hold each other.
template <class NodeType>
struct GraphOf {
  /// In an order in which they can run.
  std::vector<NodeType> nodes = {};
  std::vector<Value> inputs = {};
  std::vector<Value> outputs = {};
  /// For a subgraph: the attribute of its node that it is.
  std::string attribute = {};
  std::string rest = {};
};

struct Node;
using Graph = GraphOf<Node>;

struct Node {
  using Attribute = std::variant<std::int64_t, float, std::string, Integers>;
  using Attributes = std::map<std::string, Attribute>;

  /// With its domain and a dot before it, unless that is ONNX's own.
  std::string op;
  Names inputs;
  Names outputs;
  Attributes attributes = {};
  std::string name = {};
  std::vector<Graph> bodies = {};
  std::string rest = {};

  /// `ops` are separated by spaces.
  [[nodiscard]] bool is(std::string_view ops) const;
  /// Empty if it is left out.
  [[nodiscard]] std::string input(std::size_t i) const {
    return i < inputs.size() ? inputs[i] : "";
  }
  template <class T>
  [[nodiscard]] T attribute(const std::string& key, const T& otherwise) const {
    const auto found = attributes.find(key);
    const T* value = found == attributes.end() ? nullptr : std::get_if<T>(&found->second);
    return value != nullptr ? *value : otherwise;
  }
  [[nodiscard]] std::int64_t integer(const std::string& key, std::int64_t otherwise) const {
    return attribute(key, otherwise);
  }
};

struct Model {
  Graph graph = {};
  /// Of every graph.
  std::map<std::string, std::shared_ptr<const Constant>> constants = {};
  /// As far as shape inference got when the model was read.
  std::map<std::string, Value> values = {};
  /// Of values and nodes.
  std::set<std::string> names = {};
  /// The file's, before any upgrade.
  std::int64_t original_opset = 0;
  /// The type of the file's weights. The model computes in f32 all the same.
  DType original_type = DType::F32;
  /// ONNX Runtime runs some models that do not.
  bool passes_checker = true;
  /// The model's own file, then those of its external data.
  std::vector<std::filesystem::path> files = {};
  std::string rest = {};

  /// `wanted`, with a number after it if it is taken.
  std::string new_name(const std::string& wanted);
  /// These return the name that it got.
  std::string add_constant(const std::string& wanted, TensorData data);
  std::string add_constant(const std::string& wanted, std::shared_ptr<const Constant> constant);
  /// At the end of one of the model's graphs. Returns its one output, which is named after
  /// `wanted`.
  std::string add_node(Graph& to, const char* op, Names inputs, const std::string& wanted,
                       Node::Attributes attributes = {});
  /// Null unless `name` is an f32 constant.
  [[nodiscard]] const TensorData* floats(const std::string& name) const;
  [[nodiscard]] Value value(const std::string& name) const;
};

std::shared_ptr<const Constant> make_constant(TensorData data);

/// Outer graphs come first.
void for_each_graph(Graph& graph, const std::function<void(Graph&)>& visit);
void for_each_graph(const Graph& graph, const std::function<void(const Graph&)>& visit);

/// Who makes and who reads each value. It points into the model, and lasts until nodes are added
/// or removed.
class Links {
 public:
  explicit Links(const Model& model);

  /// Null for inputs and constants.
  [[nodiscard]] const Node* producer(const std::string& value) const;
  /// Once for each use. Null stands for a graph that has the value as an output.
  [[nodiscard]] const std::vector<const Node*>& readers(const std::string& value) const;
  /// Null unless there is one use, by a node of the graph that makes the value.
  [[nodiscard]] const Node* sole_reader(const std::string& value) const;

 private:
  std::map<std::string, const Node*> producers_;
  std::map<std::string, std::vector<const Node*>> readers_;
  std::map<const Node*, const Graph*> homes_;
};

/// Removes the nodes and constants that no output depends on.
void remove_unused(Model& model);

/// The model with these values of its main graph as its outputs.
Model with_outputs(Model model, const Names& outputs);

}  // namespace bitlathe::onnx
