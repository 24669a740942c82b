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
#include "files/input_file.h"
#include "models/onnx/model_file.h"

// Declared here because its header brings the source of every adapter with it.
namespace onnx::version_conversion {
ModelProto ConvertVersion(const ModelProto&, int);  // NOLINT(readability-identifier-naming)
}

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

/// Whether it can be a Constant. Others stay in their messages.
bool is_movable(const TensorProto& tensor, const std::string& name, const GraphProto& graph) {
  const auto is_it = [&](const ValueInfoProto& output) { return output.name() == name; };
  return (tensor.has_raw_data() || is_external(tensor) || dtype_of_code(tensor.data_type())) &&
         std::ranges::none_of(graph.output(), is_it);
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

class Reader {
 public:
  Reader(const fs::path& path, const ReadOptions& options) : path_(path), options_(options) {
    model_.files = {path};
  }

  Model read() && {
    ModelProto proto = parse();
    try {
      if (proto.functions_size() != 0) ::onnx::inliner::InlineLocalFunctions(proto, true);
      detach_tensors(*proto.mutable_graph());
      // Until version 4, every initializer had to be an input.
      proto.set_ir_version(std::max<std::int64_t>(proto.ir_version(), 4));
      if (options_.least_opset > 0) ::onnx::checker::check_model(proto);
    } catch (const Error&) {
      throw;
    } catch (const std::runtime_error& error) {
      fail(ErrorCode::BadFile, "{} is not a valid ONNX model: {}", path_.string(),
           replaced(error.what(), "\n", " "));
    }
    if (options_.least_opset > 0) upgrade(proto);
    make_names_unique(*proto.mutable_graph(), {});
    model_.graph = import_graph(*proto.mutable_graph());
    proto.clear_graph();
    proto.clear_training_info();
    model_.rest = proto.SerializeAsString();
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
    if (!proto.ParseFromString(InputFile(path_).contents(INT_MAX)) || !proto.has_graph() ||
        proto.opset_import_size() == 0) {
      fail(ErrorCode::BadFile,
           "{} is not an ONNX model, or its download was cut short; fetch or export it again",
           path_.string());
    }
    for (const auto& opset : proto.opset_import()) {
      if (is_own_domain(opset.domain())) model_.original_opset = opset.version();
    }
    return proto;
  }

  void upgrade(ModelProto& proto) const {
    const std::int64_t opset = options_.least_opset;
    if (model_.original_opset != 0 && model_.original_opset < opset) {
      try {
        proto = ::onnx::version_conversion::ConvertVersion(proto, static_cast<int>(opset));
      } catch (const std::runtime_error& error) {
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
    } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch)
      // Shapes only allow optional rewrites, and runtimes forgive models that declare wrong ones.
    }
  }

  /// `usual_length` is for a tensor that states none. Without it, that is the rest of the file.
  std::string read_external(const TensorProto& tensor, std::optional<std::size_t> usual_length) {
    const fs::path location = fs::path(external_entry(tensor, "location")).lexically_normal();
    if (location.empty() || location.is_absolute() || *location.begin() == "..") {
      fail(ErrorCode::BadFile, "\"{}\" in {} has its data at \"{}\", outside the model's folder",
           tensor.name(), path_.string(), location.string());
    }
    const fs::path path = path_.parent_path() / location;
    if (locations_.insert(location).second) model_.files.push_back(path);
    if (std::error_code ignored; !fs::exists(path, ignored)) {
      fail(ErrorCode::Io, "{} keeps its weights in {}, which is missing; copy that file too",
           path_.string(), path.string());
    }
    const InputFile file(path);
    const auto number = [&](std::string_view key, std::size_t otherwise) {
      const std::string text = external_entry(tensor, key);
      const auto parsed = text.empty() ? otherwise : parse_number<std::size_t>(text);
      if (parsed && *parsed <= INT64_MAX) return *parsed;
      fail(ErrorCode::BadFile, "\"{}\" in {} has the {} \"{}\", which is not a number of bytes",
           tensor.name(), path_.string(), key, text);
    };
    const std::size_t offset = number("offset", 0);
    const std::size_t length =
        number("length", usual_length.value_or(file.size() - std::min(offset, file.size())));
    if (offset + length > file.size()) file.fail_cut_short(offset + length);
    std::string bytes(options_.external_data ? length : 0, '\0');
    file.read(offset, std::as_writable_bytes(std::span(bytes)));
    return bytes;
  }

  /// Leaves the tensor without its elements.
  std::shared_ptr<const Constant> take_elements(TensorProto& tensor) {
    const Shape shape(tensor.dims().begin(), tensor.dims().end());
    const std::optional<DType> dtype = dtype_of_code(tensor.data_type());
    TensorMeta meta = TensorMeta::from_shape(shape, dtype.value_or(DType::U8));
    const auto bytes = std::make_shared<std::string>(
        is_external(tensor)
            ? read_external(tensor, dtype ? std::optional(meta.byte_size()) : std::nullopt)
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

  void detach(TensorProto& tensor, bool movable) {
    if (!is_external(tensor) && !movable) return;
    std::shared_ptr<const Constant> constant = take_elements(tensor);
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

  void detach_tensors(GraphProto& graph) {
    for (TensorProto& tensor : *graph.mutable_initializer()) {
      detach(tensor, is_movable(tensor, tensor.name(), graph));
    }
    for (NodeProto& node : *graph.mutable_node()) {
      const TensorProto* value = constant_value(node);
      const bool movable = value != nullptr && is_movable(*value, node.output(0), graph);
      for (AttributeProto& attribute : *node.mutable_attribute()) {
        if (attribute.has_t()) detach(*attribute.mutable_t(), movable);
        if (attribute.has_g()) detach_tensors(*attribute.mutable_g());
      }
    }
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

  bool import_constant(TensorProto& tensor, const std::string& name, const GraphProto& graph) {
    if (!is_movable(tensor, name, graph)) return false;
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
    std::set<std::string> initialized;
    for (TensorProto& tensor : *proto.mutable_initializer()) {
      const std::string& name = *initialized.insert(tensor.name()).first;
      if (!import_constant(tensor, name, proto)) *rest.add_initializer() = tensor;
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
      if (value != nullptr && import_constant(*value, node.output(0), proto)) continue;
      graph.nodes.push_back(import_node(node));
    }
    graph.rest = rest.SerializeAsString();
    return graph;
  }

  fs::path path_;
  ReadOptions options_;
  Model model_;
  std::set<fs::path> locations_;
  std::map<std::string, std::shared_ptr<const Constant>> detached_;
};

}  // namespace

Model read_model(const fs::path& path, const ReadOptions& options) {
  return Reader(path, options).read();
}

}  // namespace bitlathe::onnx
