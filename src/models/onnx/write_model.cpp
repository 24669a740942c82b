#include <onnx/checker.h>

#include <algorithm>

#include "core/fail.h"
#include "core/sizes.h"
#include "core/text.h"
#include "models/onnx/model_file.h"

namespace bitlathe::onnx {
namespace {

namespace fs = std::filesystem;
using ::onnx::AttributeProto;
using ::onnx::GraphProto;

/// Protobuf's limit is 2^31 bytes, of which the graph needs some.
constexpr std::size_t kMostInlineBytes = 2'000'000'000;
/// So that runtimes can map the tensors.
constexpr std::size_t kDataAlignment = 4096;

struct Place {
  std::string file;
  std::size_t offset;
};

/// Where each constant is that is not in the message.
using Places = std::map<std::string, Place>;

template <class Message>
void restore(Message& message, const std::string& rest) {
  if (!message.ParseFromString(rest)) fail(ErrorCode::BadFile, "the model is nested too deeply");
}

void export_attribute(const Node::Attribute& value, AttributeProto& out) {
  if (const auto* integer = std::get_if<std::int64_t>(&value)) {
    out.set_type(AttributeProto::INT);
    out.set_i(*integer);
  } else if (const auto* real = std::get_if<float>(&value)) {
    out.set_type(AttributeProto::FLOAT);
    out.set_f(*real);
  } else if (const auto* text = std::get_if<std::string>(&value)) {
    out.set_type(AttributeProto::STRING);
    out.set_s(*text);
  } else {
    out.set_type(AttributeProto::INTS);
    for (const std::int64_t each : std::get<Integers>(value)) out.add_ints(each);
  }
}

class Exporter {
 public:
  Exporter(const Model& model, const Places& places) : model_(model), places_(places) {}

  std::string serialize() {
    ::onnx::ModelProto proto;
    restore(proto, model_.rest);
    export_graph(model_.graph, *proto.mutable_graph());
    for (const auto& opset : proto.opset_import()) domains_.erase(opset.domain());
    for (const std::string& domain : domains_) {
      proto.add_opset_import()->set_domain(domain);
      proto.mutable_opset_import()->rbegin()->set_version(1);
    }
    for (const auto& [name, constant] : model_.constants) {
      const auto& users = users_[name];
      const bool is_local = users.size() == 1 && !is_large(*constant);
      export_constant(name, *constant, is_local ? **users.begin() : *proto.mutable_graph());
    }
    std::string bytes;
    if (!proto.SerializeToString(&bytes)) {
      fail(ErrorCode::LimitExceeded, "the graph is over 2 GiB without its weights");
    }
    return bytes;
  }

  static bool is_large(const Constant& constant) {
    return constant.data.as_bytes().size() >= kLargeConstantBytes;
  }

 private:
  void export_constant(const std::string& name, const Constant& constant, GraphProto& graph) {
    auto& tensor = *graph.add_initializer();
    tensor.set_name(name);
    tensor.set_data_type(constant.type);
    for (const std::size_t size : constant.shape) tensor.add_dims(static_cast<std::int64_t>(size));
    const std::span<const std::byte> bytes = constant.data.as_bytes();
    const auto place = places_.find(name);
    if (place == places_.end()) {
      tensor.set_raw_data(bytes.data(), bytes.size());
      return;
    }
    tensor.set_data_location(::onnx::TensorProto::EXTERNAL);
    const auto add = [&](const char* key, const std::string& value) {
      auto& entry = *tensor.add_external_data();
      entry.set_key(key);
      entry.set_value(value);
    };
    add("location", place->second.file);
    add("offset", std::to_string(place->second.offset));
    add("length", std::to_string(bytes.size()));
  }

  void export_node(const Node& node, GraphProto& graph) {
    auto& out = *graph.add_node();
    restore(out, node.rest);
    const std::size_t dot = node.op.rfind('.');
    if (dot != std::string::npos) out.set_domain(*domains_.insert(node.op.substr(0, dot)).first);
    out.set_op_type(node.op.substr(dot + 1));
    if (!node.name.empty()) out.set_name(node.name);
    for (const std::string& input : node.inputs) {
      out.add_input(input);
      users_[input].insert(&graph);
    }
    for (const std::string& output : node.outputs) out.add_output(output);
    for (const auto& [key, value] : node.attributes) {
      AttributeProto& attribute = *out.add_attribute();
      attribute.set_name(key);
      export_attribute(value, attribute);
    }
    for (const Graph& body : node.bodies) {
      AttributeProto& attribute = *out.add_attribute();
      attribute.set_name(body.attribute);
      attribute.set_type(AttributeProto::GRAPH);
      export_graph(body, *attribute.mutable_g());
    }
  }

  void export_graph(const Graph& graph, GraphProto& out) {
    restore(out, graph.rest);
    for (const Value& input : graph.inputs) restore(*out.add_input(), input.rest);
    for (const Value& output : graph.outputs) {
      auto& info = *out.add_output();
      restore(info, output.rest);
      info.set_name(output.name);
    }
    for (const Node& node : graph.nodes) export_node(node, out);
    // ONNX Runtime fuses a residual sum with its layer norm only if it is told their shapes.
    for (const Node& node : graph.nodes) {
      const Value sum = node.op == "Add" ? model_.value(node.outputs[0]) : Value{};
      if (sum.dimensions && std::ranges::count(graph.outputs, sum.name, &Value::name) == 0) {
        restore(*out.add_value_info(), sum.rest);
      }
    }
  }

  const Model& model_;
  const Places& places_;
  std::map<std::string, std::set<GraphProto*>> users_;
  std::set<std::string> domains_;
};

void write_text(OutputFile& file, const std::string& text) {
  file.write(0, std::as_bytes(std::span(text)));
}

Session check_and_load(const Model& model, const fs::path& path, const Context& context) {
  try {
    if (model.passes_checker) ::onnx::checker::check_model(path.string());
  } catch (const std::runtime_error& error) {
    fail(ErrorCode::Unsupported, "the result fails the ONNX checker, so nothing was written: {}",
         replaced(error.what(), "\n", " "));
  }
  return {path, context};
}

}  // namespace

ModelImage image_of(const Model& model) {
  ModelImage image;
  Places places;
  for (const auto& [name, constant] : model.constants) {
    if (!Exporter::is_large(*constant)) continue;
    const std::string file = std::to_string(places.size());
    places[name] = {file, 0};
    image.files[file] = constant->data.as_bytes();
  }
  image.proto = Exporter(model, places).serialize();
  return image;
}

fs::path data_path_for(const fs::path& path) { return fs::path(path) += ".data"; }

ModelWriter::ModelWriter(fs::path path) : path_(std::move(path)), file_(path_) {}

Session ModelWriter::write(const Model& model, const Context& context) {
  std::size_t constant_bytes = 0;
  for (const auto& entry : model.constants) constant_bytes += entry.second->data.as_bytes().size();
  Places places;
  if (model.files.size() > 1 || constant_bytes > kMostInlineBytes) {
    for (const auto& [name, constant] : model.constants) {
      if (!Exporter::is_large(*constant)) continue;
      if (!data_) data_.emplace(data_path_for(path_));
      bytes_ = round_up(bytes_, kDataAlignment);
      places[name] = {data_path_for(path_).filename().string(), bytes_};
      data_->write(bytes_, constant->data.as_bytes());
      bytes_ += constant->data.as_bytes().size();
    }
  }
  {
    const std::string proto = Exporter(model, places).serialize();
    write_text(file_, proto);
    bytes_ += proto.size();
  }
  if (!data_) return check_and_load(model, file_.temporary_path(), context);

  // The data is not yet under the name that the model gives, so a twin that knows where it is
  // stands in.
  for (auto& entry : places) entry.second.file = data_->temporary_path().filename().string();
  OutputFile twin(data_->temporary_path(), OutputFile::Use::Scratch);
  write_text(twin, Exporter(model, places).serialize());
  return check_and_load(model, twin.temporary_path(), context);
}

void ModelWriter::commit() {
  const CommitLock lock(path_);
  if (data_) data_->commit();
  file_.commit();
}

}  // namespace bitlathe::onnx
