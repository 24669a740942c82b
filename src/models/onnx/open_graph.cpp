#include "models/onnx/open_graph.h"

#include "core/fail.h"
#include "core/text.h"
#include "files/hub/hub.h"
#include "files/io/paths.h"

namespace bitlathe::onnx {

Model open_model(const std::string& input, const ReadOptions& options, const Context& context) {
  if (!has_ending(input, ".onnx")) {
    fail(ErrorCode::InvalidArgument,
         "\"{}\" is not an ONNX model; name a .onnx file, or hf://ORG/NAME/FILE.onnx", input);
  }
  const std::optional<HubAddress> address = HubAddress::parse(input);
  if (!address) return read_model(input, options);
  const std::string pattern = literal_pattern(address->file);
  return read_model(hub_download(*address, {pattern, pattern + "?data*"}, context) / address->file,
                    options);
}

std::string quantized_op(const Model& model) {
  std::string found;
  for_each_graph(model.graph, [&](const Graph& graph) {
    for (const Node& node : graph.nodes) {
      for (const std::string_view sign :
           {"uantize", "QLinear", "Integer", "QGemm", "NBits", "Bnb4"}) {
        if (found.empty() && contains(node.op, sign)) found = node.op;
      }
    }
  });
  return found;
}

}  // namespace bitlathe::onnx
