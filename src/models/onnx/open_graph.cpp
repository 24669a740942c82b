#include "models/onnx/open_graph.h"

#include "core/fail.h"
#include "core/text.h"
#include "files/io/paths.h"
#include "models/open_model.h"

namespace bitlathe::onnx {

Model open_model(const std::string& input, const ReadOptions& options, const Context& context) {
  if (!has_ending(input, ".onnx")) {
    fail(ErrorCode::InvalidArgument,
         "\"{}\" is not an ONNX model; name a .onnx file, or hf://ORG/NAME/FILE.onnx", input);
  }
  return read_model(resolve_input(input, context), options);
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
