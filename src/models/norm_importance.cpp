#include "models/norm_importance.h"

#include <array>
#include <numeric>
#include <optional>
#include <string>
#include <utility>

namespace bitlathe {
namespace {

/// How a matrix's name starts, within its layer, and the norm before it.
constexpr auto kNormBefore = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"attn_q.", "attn_norm"},
    {"attn_k.", "attn_norm"},
    {"attn_v.", "attn_norm"},
    {"attn_qkv.", "attn_norm"},
    {"ffn_up", "ffn_norm"},
    {"ffn_gate", "ffn_norm"},
    {"output.", "output_norm"},
});

std::optional<std::string> norm_before(std::string_view name) {
  const std::size_t layer_end = name.starts_with("blk.") ? name.find('.', 4) + 1 : 0;
  for (const auto& [start, norm] : kNormBefore) {
    if (name.substr(layer_end).starts_with(start))
      return std::string(name.substr(0, layer_end)).append(norm);
  }
  return std::nullopt;
}

}  // namespace

NormImportance::NormImportance(const GgufModel& model) {
  for (const StoredTensor& tensor : model.tensors) tensors_[tensor.name] = &tensor;
}

std::vector<float> NormImportance::for_tensor(const StoredTensor& tensor) const {
  const bool tied = tensor.name == "token_embd.weight" && !tensors_.contains("output.weight");
  const std::optional<std::string> norm =
      norm_before(tied ? "output.weight" : std::string_view(tensor.name));
  if (!norm) return {};

  const std::size_t columns = tensor.meta.row_length();
  std::vector<float> importance;
  for (const std::string& name : {*norm + ".weight", *norm + ".bias"}) {
    const auto part = tensors_.find(name);
    if (part == tensors_.end() ||
        part->second->meta != TensorMeta::from_shape({columns}, DType::F32))
      continue;
    std::vector<float> values(columns);
    part->second->read(0, std::as_writable_bytes(std::span(values)));
    importance.resize(columns);
    for (std::size_t i = 0; i < columns; ++i) importance[i] += values[i] * values[i];
  }
  const float sum = std::accumulate(importance.begin(), importance.end(), 0.0F);
  if (!(sum > 0 && sum < 1e30F)) return {};
  // A small gain often tames a column of large values, so it is no sign of little importance.
  for (float& weight : importance) weight += sum / static_cast<float>(4 * columns);
  return importance;
}

}  // namespace bitlathe
