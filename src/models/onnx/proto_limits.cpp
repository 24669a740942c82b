#include "models/onnx/proto_limits.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/wire_format_lite.h>
#include <onnx/onnx_pb.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "core/fail.h"
#include "files/io/limits.h"
#include "files/stored/checks.h"

namespace bitlathe::onnx {
namespace {

namespace protobuf = google::protobuf;
using protobuf::internal::WireFormatLite;

class FieldCounter : protobuf::io::CopyingInputStream {
 public:
  explicit FieldCounter(const InputFile& file) : file_(file) {}

  /// False if the message is damaged.
  bool count(const protobuf::Descriptor& message) {
    while (const std::uint32_t tag = stream_.ReadTag()) {
      const auto* field = message.FindFieldByNumber(WireFormatLite::GetTagFieldNumber(tag));
      const auto type = WireFormatLite::GetTagWireType(tag);
      const bool is_sized = type == WireFormatLite::WIRETYPE_LENGTH_DELIMITED;
      if (type == WireFormatLite::WIRETYPE_START_GROUP) return false;
      if (is_sized && ++fields_ > limits::kOnnxFields) {
        fail(ErrorCode::LimitExceeded, "{} has over {} messages and strings, which is the limit",
             file_.path().string(), limits::kOnnxFields);
      }
      const protobuf::Descriptor* inner = is_sized && field ? field->message_type() : nullptr;
      if (!(inner ? count_within(*inner) : WireFormatLite::SkipField(&stream_, tag))) return false;
    }
    return stream_.ConsumedEntireMessage();
  }

 private:
  bool count_within(const protobuf::Descriptor& message) {
    int size = 0;
    if (!stream_.ReadVarintSizeAsInt(&size)) return false;
    const auto [limit, depth_left] = stream_.IncrementRecursionDepthAndPushLimit(size);
    return depth_left >= 0 && count(message) && stream_.DecrementRecursionDepthAndPopLimit(limit);
  }

  int Skip(int count) override {
    const std::size_t size = std::min<std::size_t>(count, file_.size() - position_);
    position_ += size;
    return static_cast<int>(size);
  }

  int Read(void* buffer, int count) override {
    const std::size_t start = position_;
    const int size = Skip(count);
    file_.read(start, {static_cast<std::byte*>(buffer), position_ - start});
    return size;
  }

  const InputFile& file_;
  std::size_t position_ = 0;
  std::size_t fields_ = 0;
  protobuf::io::CopyingInputStreamAdaptor adaptor_{this};
  protobuf::io::CodedInputStream stream_{&adaptor_};
};

/// In doubles, which calls within calls cannot overflow unnoticed.
struct GraphSize {
  double nodes = 0;
  double bytes = 0;
  /// Attributes that stand for one of the caller's.
  double references = 0;

  void add(const GraphSize& other, double times = 1) {
    if (times == 0) return;
    *this = {nodes + times * other.nodes, bytes + times * other.bytes,
             references + times * other.references};
  }
  void widen(const GraphSize& other) {
    *this = {std::max(nodes, other.nodes), std::max(bytes, other.bytes),
             std::max(references, other.references)};
  }
};

class InlinedSize {
 public:
  InlinedSize(const ::onnx::ModelProto& model, const std::filesystem::path& path) : path_(path) {
    for (const auto& function : model.functions())
      functions_[key_of(function.domain(), function.name(), function.overload())] = {&function};
  }

  /// `bytes` are those that inlining adds.
  GraphSize of(const protobuf::RepeatedPtrField<::onnx::NodeProto>& nodes, std::size_t depth) {
    check_limit(path_, depth, limits::kOnnxDepth, "levels of functions and subgraphs");
    GraphSize size;
    for (const ::onnx::NodeProto& node : nodes) {
      const auto called = functions_.find(key_of(node.domain(), node.op_type(), node.overload()));
      if (called != functions_.end()) {
        size.add(of_call(node, called->second, depth));
        continue;
      }
      size.nodes += 1;
      for (const auto& attribute : node.attribute()) size.add(of(attribute, depth));
    }
    return size;
  }

 private:
  using Key = std::tuple<std::string_view, std::string_view, std::string_view>;
  struct Function {
    const ::onnx::FunctionProto* proto;
    std::optional<GraphSize> body = {};
    GraphSize largest_default = {};
  };

  static Key key_of(std::string_view domain, std::string_view name, std::string_view overload) {
    return {domain == "ai.onnx" ? "" : domain, name, overload};
  }

  GraphSize of(const ::onnx::AttributeProto& attribute, std::size_t depth) {
    GraphSize size = {.references = attribute.ref_attr_name().empty() ? 0.0 : 1.0};
    if (attribute.has_g()) size.add(of(attribute.g().node(), depth + 1));
    for (const auto& graph : attribute.graphs()) size.add(of(graph.node(), depth + 1));
    return size;
  }

  GraphSize largest(const protobuf::RepeatedPtrField<::onnx::AttributeProto>& attributes,
                    std::size_t depth) {
    GraphSize most;
    for (const auto& attribute : attributes) {
      GraphSize size = of(attribute, depth);
      size.bytes += static_cast<double>(attribute.ByteSizeLong());
      most.widen(size);
    }
    return most;
  }

  /// Each reference in the body may become a copy of the largest argument.
  GraphSize of_call(const ::onnx::NodeProto& call, Function& function, std::size_t depth) {
    if (!function.body) {
      function.largest_default = largest(function.proto->attribute_proto(), depth + 1);
      function.body = of(function.proto->node(), depth + 1);
      function.body->bytes += static_cast<double>(function.proto->ByteSizeLong());
    }
    GraphSize argument = largest(call.attribute(), depth);
    argument.widen(function.largest_default);
    GraphSize size = {function.body->nodes + 1, function.body->bytes};
    size.add(argument, function.body->references);
    return size;
  }

  const std::filesystem::path& path_;
  std::map<Key, Function> functions_;
};

}  // namespace

void check_field_count(const InputFile& file) {
  FieldCounter(file).count(*::onnx::ModelProto::descriptor());
}

void check_inlined_size(const ::onnx::ModelProto& model, const std::filesystem::path& path) {
  const GraphSize size = InlinedSize(model, path).of(model.graph().node(), 0);
  const auto whole = [](double count) { return static_cast<std::size_t>(std::min(1e18, count)); };
  check_limit(path, whole(size.nodes), limits::kOnnxNodes, "nodes, with its functions inlined");
  check_limit(path, whole(size.bytes), limits::kOnnxInlinedBytes, "bytes of inlined functions");
}

}  // namespace bitlathe::onnx
