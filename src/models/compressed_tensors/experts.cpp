#include "models/compressed_tensors/experts.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>

#include "core/text.h"
#include "files/io/limits.h"
#include "models/views.h"

namespace bitlathe {
namespace {

struct ExpertNaming {
  std::string_view model_type;
  /// The module that holds the router and the experts, where that is not ".mlp.".
  std::string_view block = {};
  /// Gate, up and down.
  std::array<std::string_view, 3> names = {"gate_proj", "up_proj", "down_proj"};
};

constexpr ExpertNaming kExpertNamings[] = {
    {"qwen2_moe"},
    {"qwen3_moe"},
    {"qwen3_5_moe"},
    {"qwen3_5_moe_text"},
    {"deepseek_v3"},
    {"glm4_moe"},
    {"nemotron_h"},
    {"mixtral", ".block_sparse_moe.", {"w1", "w3", "w2"}},
    {"minimax_m2", ".block_sparse_moe.", {"w1", "w3", "w2"}},
};

}  // namespace

bool is_expert_stack(const StoredTensor& tensor) {
  return tensor.meta.shape().size() == 3 && contains(tensor.name, ".experts.") &&
         tensor.meta.numel() != 0;
}

void split_experts(std::string_view model_type, std::vector<StoredTensor>& tensors) {
  const auto* naming = std::ranges::find(kExpertNamings, model_type, &ExpertNaming::model_type);
  if (naming == std::end(kExpertNamings) || std::ranges::none_of(tensors, is_expert_stack)) return;
  // For each layer's experts: the shape of their down projections.
  std::map<std::string, Shape> downs;
  const auto parent = [](const std::string& name) {
    return name.substr(0, name.rfind(".experts.")) + ".experts.";
  };
  for (StoredTensor& tensor : tensors) {
    if (!naming->block.empty()) tensor.name = replaced(tensor.name, ".mlp.", naming->block);
    if (is_expert_stack(tensor) && contains(tensor.name, ".experts.down_proj"))
      downs[parent(tensor.name)] = tensor.meta.shape();
  }
  std::vector<StoredTensor> result;
  for (const StoredTensor& tensor : tensors) {
    const Shape& shape = tensor.meta.shape();
    const std::string start = parent(tensor.name);
    const auto down = is_expert_stack(tensor) ? downs.find(start) : downs.end();
    const std::string name =
        down != downs.end() ? replaced(tensor.name.substr(start.size()), ".weight", "") : "";
    // Indices into the names. The first axis of each part runs over its outputs.
    std::vector<std::size_t> parts;
    if (name == "down_proj") parts = {2};
    if (name == "up_proj") parts = {1};
    if (name == "gate_up_proj" && shape[1] == 2 * down->second[2]) parts = {0, 1};
    if (parts.empty() || shape[0] > limits::kExperts) {
      result.push_back(tensor);
      continue;
    }
    const std::size_t rows = shape[1] / parts.size();
    for (std::size_t expert = 0; expert < shape[0]; ++expert) {
      for (std::size_t i = 0; i < parts.size(); ++i) {
        result.emplace_back(sliced(selected(tensor, 0, expert), 0, i * rows, rows)).name =
            fmt::format("{}{}.{}.weight", start, expert, naming->names[parts[i]]);
      }
    }
  }
  tensors = std::move(result);
}

}  // namespace bitlathe
