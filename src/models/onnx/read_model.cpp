// Large tensors leave the message first. What the ONNX library then checks, upgrades and infers is
// small, whatever the size of the model.
#include <fmt/format.h>
#include <onnx/checker.h>
#include <onnx/inliner/inliner.h>
#include <onnx/shape_inference/implementation.h>

#include <algorithm>
#include <climits>
#include <cstring>

#include "core/fail.h"
#include "core/text.h"
#include "files/io/limits.h"
#include "files/stored/checks.h"
#include "models/onnx/external_data.h"
#include "models/onnx/model_file.h"
#include "models/onnx/old_operators.h"
#include "models/onnx/proto_limits.h"
#include "models/onnx/proto_repairs.h"

namespace bitlathe::onnx {
namespace {

namespace fs = std::filesystem;
using ::onnx::AttributeProto;
using ::onnx::GraphProto;
using ::onnx::ModelProto;
using ::onnx::NodeProto;
using ::onnx::TensorProto;
using ::onnx::ValueInfoProto;

bool is_own_domain(const std::string& domain) { return domain.empty() || domain == "ai.onnx"; }

bool is_external(const TensorProto& tensor) {
  return tensor.data_location() == TensorProto::EXTERNAL;
}

std::string external_entry(const TensorProto& tensor, std::string_view key) {
  for (const auto& entry : tensor.external_data()) {
    if (entry.key() == key) return entry.value();
  }
  return "";
}

/// The `value` of a Constant node, or null.
TensorProto* constant_value(NodeProto& node) {
  const bool has_value = node.op_type() == "Constant" && is_own_domain(node.domain()) &&
                         node.output_size() == 1 && node.attribute_size() == 1 &&
                         node.attribute(0).has_t();
  return has_value ? node.mutable_attribute(0)->mutable_t() : nullptr;
}

std::set<std::string> output_names(const GraphProto& graph) {
  std::set<std::string> names;
  for (const ValueInfoProto& output : graph.output()) names.insert(output.name());
  return names;
}

/// Whether it can be a Constant. Others stay in their messages.
bool is_movable(const TensorProto& tensor, const std::string& name,
                const std::set<std::string>& graph_outputs) {
  return (tensor.has_raw_data() || is_external(tensor) || dtype_of_code(tensor.data_type())) &&
         !graph_outputs.contains(name);
}

/// Tensors, each with whether it is movable.
using TensorList = std::vector<std::pair<TensorProto*, bool>>;

void list_sparse(::onnx::SparseTensorProto& tensor, TensorList& list) {
  if (tensor.has_values()) list.emplace_back(tensor.mutable_values(), false);
  if (tensor.has_indices()) list.emplace_back(tensor.mutable_indices(), false);
}

void list_tensors(GraphProto& graph, TensorList& list, bool may_move);

void list_tensors(AttributeProto& attribute, TensorList& list, bool movable, bool may_move) {
  if (attribute.has_t()) list.emplace_back(attribute.mutable_t(), movable);
  for (TensorProto& tensor : *attribute.mutable_tensors()) list.emplace_back(&tensor, false);
  if (attribute.has_sparse_tensor()) list_sparse(*attribute.mutable_sparse_tensor(), list);
  for (auto& tensor : *attribute.mutable_sparse_tensors()) list_sparse(tensor, list);
  if (attribute.has_g()) list_tensors(*attribute.mutable_g(), list, may_move);
  for (GraphProto& body : *attribute.mutable_graphs()) list_tensors(body, list, false);
}

void list_tensors(GraphProto& graph, TensorList& list, bool may_move) {
  const std::set<std::string> outputs = output_names(graph);
  for (TensorProto& tensor : *graph.mutable_initializer())
    list.emplace_back(&tensor, may_move && is_movable(tensor, tensor.name(), outputs));
  for (auto& tensor : *graph.mutable_sparse_initializer()) list_sparse(tensor, list);
  for (NodeProto& node : *graph.mutable_node()) {
    const TensorProto* value = constant_value(node);
    const bool movable =
        may_move && value != nullptr && is_movable(*value, node.output(0), outputs);
    for (AttributeProto& attribute : *node.mutable_attribute())
      list_tensors(attribute, list, movable, may_move);
  }
}

/// Misses none, because a runtime would follow the name of any external data that is left.
TensorList all_tensors(ModelProto& model) {
  TensorList list;
  list_tensors(*model.mutable_graph(), list, true);
  for (::onnx::FunctionProto& function : *model.mutable_functions()) {
    for (auto& given : *function.mutable_attribute_proto()) list_tensors(given, list, false, false);
    for (NodeProto& node : *function.mutable_node()) {
      for (auto& attribute : *node.mutable_attribute()) list_tensors(attribute, list, false, false);
    }
  }
  return list;
}

/// Each number of a typed field holds one element in its lowest bytes.
std::string raw_bytes(const TensorProto& tensor, std::size_t width) {
  std::string bytes;
  const auto append = [&](const auto& numbers) {
    for (const auto& number : numbers) {
      bytes.append(reinterpret_cast<const char*>(&number), std::min(width, sizeof number));
    }
  };
  append(tensor.float_data());
  append(tensor.double_data());
  append(tensor.int32_data());
  append(tensor.int64_data());
  append(tensor.uint64_data());
  return bytes;
}

Value import_value(const ValueInfoProto& info) {
  Value value = {.name = info.name(), .rest = info.SerializeAsString()};
  const auto& tensor = info.type().tensor_type();
  value.dtype = dtype_of_code(tensor.elem_type());
  if (!tensor.has_shape()) return value;
  value.dimensions.emplace();
  for (const auto& size : tensor.shape().dim()) {
    value.dimensions->push_back({size.has_dim_value() ? size.dim_value() : -1, size.dim_param()});
  }
  return value;
}

/// The inliner's conversion between opsets crashes on a faulty function, and a valid one needs
/// none: the checker requires its operators to be the same in the model's opsets.
void inline_functions(ModelProto& model) {
  ::onnx::checker::check_model(model);
  std::map<std::string, std::int64_t> versions;
  const auto domain_of = [](const auto& opset) {
    return is_own_domain(opset.domain()) ? "" : opset.domain();
  };
  for (const auto& opset : model.opset_import()) versions[domain_of(opset)] = opset.version();
  for (::onnx::FunctionProto& function : *model.mutable_functions()) {
    for (auto& opset : *function.mutable_opset_import())
      opset.set_version(versions.try_emplace(domain_of(opset), opset.version()).first->second);
  }
  ::onnx::inliner::InlineLocalFunctions(model, false);
  sort_nodes(*model.mutable_graph());
}

class Reader {
 public:
  Reader(const fs::path& path, const ReadOptions& options) : path_(path), options_(options) {}

  Model read() && {
    ModelProto proto = parse();
    try {
      check_inlined_size(proto, path_);
      proto.clear_training_info();
      detach_tensors(proto);
      // Until version 4, every initializer had to be an input.
      proto.set_ir_version(std::max<std::int64_t>(proto.ir_version(), 4));
      if (options_.external_data) sort_nodes(*proto.mutable_graph());
      if (proto.functions_size() != 0 && options_.external_data) inline_functions(proto);
      if (options_.least_opset > 0) {
        model_.passes_checker = check_nodes(proto, model_.original_opset);
        convert_to_f32(proto);
      }
    } catch (const Error&) {
      throw;
    } catch (const std::exception& error) {
      fail(ErrorCode::BadFile, "{} is not a valid ONNX model: {}", path_.string(),
           replaced(error.what(), "\n", " "));
    }
    if (options_.least_opset > 0) upgrade(proto);
    make_names_unique(*proto.mutable_graph(), {});
    model_.graph = import_graph(*proto.mutable_graph());
    proto.clear_graph();
    model_.rest = proto.SerializeAsString();
    keep_old_meanings(model_, options_.least_opset);
    // Only now is every name known that a new one must differ from.
    std::set<std::string> node_names;
    for_each_graph(model_.graph, [&](Graph& graph) {
      for (Node& node : graph.nodes) {
        if (!node.name.empty() && node_names.insert(node.name).second) continue;
        node.name = model_.new_name(node.name.empty() ? node.op : node.name);
      }
    });
    return std::move(model_);
  }

 private:
  ModelProto parse() {
    ModelProto proto;
    const InputFile file(path_);
    check_field_count(file);
    if (!proto.ParseFromString(file.contents(INT_MAX)) || !proto.has_graph() ||
        proto.opset_import_size() == 0) {
      fail(ErrorCode::BadFile,
           "{} is not an ONNX model, or its download was cut short; fetch or export it again",
           path_.string());
    }
    for (const auto& opset : proto.opset_import()) {
      if (!is_own_domain(opset.domain())) continue;
      if (opset.version() < 1 || opset.version() > INT_MAX)
        fail(ErrorCode::BadFile, "{} is damaged: its opset is {}", path_.string(), opset.version());
      model_.original_opset = opset.version();
    }
    return proto;
  }

  /// If most of its weights are f16 or f64.
  void convert_to_f32(ModelProto& proto) {
    std::map<DType, std::size_t> counts = {{DType::F32, 0}};
    for (const auto& [place, constant] : detached_) {
      const DType dtype = constant->data.dtype();
      if (counts.contains(dtype) || dtype == DType::F16 || dtype == DType::F64)
        counts[dtype] += constant->data.num_elements();
    }
    model_.original_type =
        std::ranges::max_element(counts, {}, [](const auto& it) { return it.second; })->first;
    if (model_.original_type == DType::F32) return;
    const int type = code_of_dtype(model_.original_type);
    for (const auto& [tensor, movable] : all_tensors(proto)) {
      if (tensor->data_type() != type) continue;
      if (is_external(*tensor)) {
        auto& constant = detached_.at(external_entry(*tensor, "location"));
        constant = make_constant(constant->data.convert_dtype(DType::F32));
      } else {
        const TensorData values = take_elements(*tensor)->data.convert_dtype(DType::F32);
        tensor->set_raw_data(values.as_bytes().data(), values.as_bytes().size());
      }
      tensor->set_data_type(TensorProto::FLOAT);
    }
    compute_in_f32(*proto.mutable_graph(), type);
  }

  void upgrade(ModelProto& proto) const {
    const std::int64_t opset = options_.least_opset;
    if (model_.original_opset != 0 && model_.original_opset < opset) {
      try {
        raise_opset(proto, model_.original_opset, opset);
      } catch (const std::exception& error) {
        fail(ErrorCode::Unsupported,
             "{} has opset {}, and cannot be upgraded to the {} that this scheme needs ({}); "
             "export it again at that opset",
             path_.string(), model_.original_opset, opset, error.what());
      }
    }
    proto.set_ir_version(std::max<std::int64_t>(proto.ir_version(), opset >= 21 ? 10 : 7));
    try {
      ::onnx::shape_inference::InferShapes(
          proto, ::onnx::OpSchemaRegistry::Instance(),
          ::onnx::ShapeInferenceOptions(false, 0, /*data_prop_val=*/true));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // Shapes only allow optional rewrites, and runtimes forgive models that declare wrong ones.
    }
  }

  /// For a type that is no plain number, the type is U8.
  [[nodiscard]] TensorMeta meta_of(const TensorProto& tensor) const {
    check_limit(path_, tensor.dims_size(), limits::kOnnxRank, "dimensions in a tensor");
    const Shape shape(tensor.dims().begin(), tensor.dims().end());
    check_shape(path_, tensor.name(), shape);
    return TensorMeta::from_shape(shape, dtype_of_code(tensor.data_type()).value_or(DType::U8));
  }

  /// Leaves the tensor without its elements. `range` is where they are, if they are external.
  std::shared_ptr<const Constant> take_elements(TensorProto& tensor,
                                                const ExternalData::Range& range = {}) {
    const std::optional<DType> dtype = dtype_of_code(tensor.data_type());
    TensorMeta meta = meta_of(tensor);
    const Shape shape = meta.shape();
    const auto bytes = std::make_shared<std::string>(
        is_external(tensor)     ? (options_.external_data ? range.read() : "")
        : tensor.has_raw_data() ? std::move(*tensor.mutable_raw_data())
                                : raw_bytes(tensor, block_bytes(meta.dtype())));
    if (!dtype || (is_external(tensor) && !options_.external_data)) {
      meta = TensorMeta::from_shape({bytes->size()}, DType::U8);
    }
    if (bytes->size() != meta.byte_size()) {
      fail(ErrorCode::BadFile, "\"{}\" in {} has {} bytes of data, and its shape needs {}",
           tensor.name(), path_.string(), bytes->size(), meta.byte_size());
    }
    TensorProto bare;
    bare.set_name(tensor.name());
    bare.set_data_type(tensor.data_type());
    *bare.mutable_dims() = tensor.dims();
    tensor.Swap(&bare);
    return std::make_shared<Constant>(
        Constant{shape, tensor.data_type(),
                 TensorData::borrow(std::as_bytes(std::span(*bytes)), meta, bytes)});
  }

  void detach(TensorProto& tensor, bool movable, const ExternalData::Range& range) {
    if (!is_external(tensor) && !movable) return;
    std::shared_ptr<const Constant> constant = take_elements(tensor, range);
    const std::span<const std::byte> bytes = constant->data.as_bytes();
    if (!movable || (bytes.size() < kLargeConstantBytes && options_.external_data)) {
      tensor.set_raw_data(bytes.data(), bytes.size());
      return;
    }
    // To the checker, a location that starts with # is in memory.
    tensor.set_data_location(TensorProto::EXTERNAL);
    auto& entry = *tensor.add_external_data();
    entry.set_key("location");
    entry.set_value(fmt::format("#{}", detached_.size()));
    detached_[entry.value()] = std::move(constant);
  }

  /// Every claim is checked before the first byte is read.
  void detach_tensors(ModelProto& proto) {
    const TensorList tensors = all_tensors(proto);
    check_limit(path_, tensors.size(), limits::kTensors, "tensors");
    ExternalData external(path_);
    std::vector<ExternalData::Range> ranges(tensors.size());
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const TensorProto& tensor = *tensors[i].first;
      const std::size_t bytes = meta_of(tensor).byte_size();
      if (!is_external(tensor)) continue;
      ranges[i] =
          external.claim(tensor.name(),
                         {external_entry(tensor, "location"), external_entry(tensor, "offset"),
                          external_entry(tensor, "length")},
                         dtype_of_code(tensor.data_type()) ? std::optional(bytes) : std::nullopt);
    }
    model_.files = external.files();
    model_.files.insert(model_.files.begin(), path_);
    for (std::size_t i = 0; i < tensors.size(); ++i)
      detach(*tensors[i].first, tensors[i].second, ranges[i]);
  }

  /// Sibling subgraphs may use one name for different values. Outer graphs keep theirs.
  void make_names_unique(GraphProto& graph, std::map<std::string, std::string> renamed) {
    std::set<std::string> own;
    for (const auto& input : graph.input()) own.insert(input.name());
    for (const auto& tensor : graph.initializer()) own.insert(tensor.name());
    for (const auto& tensor : graph.sparse_initializer()) own.insert(tensor.values().name());
    for (const auto& node : graph.node()) own.insert(node.output().begin(), node.output().end());
    own.erase("");
    for (const std::string& name : own) {
      if (std::string unique = model_.new_name(name); unique != name) renamed[name] = unique;
    }
    const auto rename = [&](std::string& name) {
      if (const auto found = renamed.find(name); found != renamed.end()) name = found->second;
    };
    for (auto* list : {graph.mutable_input(), graph.mutable_output(), graph.mutable_value_info()}) {
      for (auto& value : *list) rename(*value.mutable_name());
    }
    for (auto& tensor : *graph.mutable_initializer()) rename(*tensor.mutable_name());
    for (auto& tensor : *graph.mutable_sparse_initializer()) {
      rename(*tensor.mutable_values()->mutable_name());
    }
    for (NodeProto& node : *graph.mutable_node()) {
      std::ranges::for_each(*node.mutable_input(), rename);
      std::ranges::for_each(*node.mutable_output(), rename);
      for (AttributeProto& attribute : *node.mutable_attribute()) {
        if (attribute.has_g()) make_names_unique(*attribute.mutable_g(), renamed);
      }
    }
  }

  bool import_constant(TensorProto& tensor, const std::string& name,
                       const std::set<std::string>& outputs) {
    if (!is_movable(tensor, name, outputs)) return false;
    model_.constants[name] = is_external(tensor) ? detached_.at(external_entry(tensor, "location"))
                                                 : take_elements(tensor);
    return true;
  }

  Node import_node(NodeProto& proto) {
    Node node = {.op = is_own_domain(proto.domain()) ? proto.op_type()
                                                     : proto.domain() + "." + proto.op_type(),
                 .inputs = {proto.input().begin(), proto.input().end()},
                 .outputs = {proto.output().begin(), proto.output().end()},
                 .name = proto.name()};
    model_.names.insert(node.name);
    NodeProto rest;
    for (AttributeProto& attribute : *proto.mutable_attribute()) {
      const std::string& key = attribute.name();
      if (attribute.type() == AttributeProto::INT) {
        node.attributes[key] = attribute.i();
      } else if (attribute.type() == AttributeProto::FLOAT) {
        node.attributes[key] = attribute.f();
      } else if (attribute.type() == AttributeProto::STRING) {
        node.attributes[key] = attribute.s();
      } else if (attribute.type() == AttributeProto::INTS) {
        node.attributes[key] = Integers(attribute.ints().begin(), attribute.ints().end());
      } else if (attribute.has_g()) {
        node.bodies.push_back(import_graph(*attribute.mutable_g()));
        node.bodies.back().attribute = key;
      } else {
        *rest.add_attribute() = attribute;
      }
    }
    node.rest = rest.SerializeAsString();
    return node;
  }

  Graph import_graph(GraphProto& proto) {
    Graph graph;
    GraphProto rest;
    rest.set_name(proto.name());
    if (proto.has_doc_string()) rest.set_doc_string(proto.doc_string());
    *rest.mutable_metadata_props() = proto.metadata_props();
    *rest.mutable_sparse_initializer() = proto.sparse_initializer();
    const std::set<std::string> outputs = output_names(proto);
    std::set<std::string> initialized;
    for (TensorProto& tensor : *proto.mutable_initializer()) {
      const std::string& name = *initialized.insert(tensor.name()).first;
      if (!import_constant(tensor, name, outputs)) *rest.add_initializer() = tensor;
    }
    for (const auto& input : proto.input()) {
      if (!initialized.contains(input.name())) graph.inputs.push_back(import_value(input));
    }
    for (const auto& output : proto.output()) graph.outputs.push_back(import_value(output));
    for (const auto* list : {&proto.value_info(), &proto.input(), &proto.output()}) {
      for (const auto& info : *list) model_.values[info.name()] = import_value(info);
    }
    for (NodeProto& node : *proto.mutable_node()) {
      TensorProto* value = constant_value(node);
      if (value != nullptr && import_constant(*value, node.output(0), outputs)) continue;
      graph.nodes.push_back(import_node(node));
    }
    graph.rest = rest.SerializeAsString();
    return graph;
  }

  fs::path path_;
  ReadOptions options_;
  Model model_;

  std::map<std::string, std::shared_ptr<const Constant>> detached_;
};

}  // namespace

Model read_model(const fs::path& path, const ReadOptions& options) {
  return Reader(path, options).read();
}

}  // namespace bitlathe::onnx
