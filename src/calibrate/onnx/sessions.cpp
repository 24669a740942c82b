#include "calibrate/onnx/sessions.h"

#include <algorithm>

#include "core/checksum.h"
#include "models/onnx/model_file.h"

namespace bitlathe::onnx {
namespace {

bool draws_numbers(const Node& node) {
  return node.op.starts_with("Random") || node.is("Bernoulli Multinomial") ||
         (node.op == "Dropout" && !node.input(2).empty());
}

bool has_random_nodes(const Model& model) {
  bool found = false;
  for_each_graph(model.graph,
                 [&](const Graph& it) { found |= std::ranges::any_of(it.nodes, draws_numbers); });
  return found;
}

}  // namespace

Session seeded_session(const Model& model, const Context& context) {
  if (!has_random_nodes(model)) return {image_of(model), context};
  Model seeded = model;
  for_each_graph(seeded.graph, [](Graph& graph) {
    for (Node& node : graph.nodes) {
      if (!draws_numbers(node)) continue;
      const auto seed = std::int64_t(checksum(std::as_bytes(std::span(node.name))) % 1'000'000 + 1);
      node.attributes.try_emplace(
          "seed", node.op == "Dropout" ? Node::Attribute(seed) : Node::Attribute(float(seed)));
    }
  });
  return {image_of(seeded), context};
}

Session seeded_session(const Model& model, const Session& loaded, const Context& context) {
  return has_random_nodes(model) ? seeded_session(model, context) : loaded;
}

Session open_original(const Model& model, const Context& context) {
  try {
    return {model.files[0], context};
  } catch (const Error& error) {
    // It refuses the oldest opsets, and external data behind the links of a download cache.
    if (error.code() != ErrorCode::BadFile) throw;
    return {image_of(model), context};
  }
}

}  // namespace bitlathe::onnx
