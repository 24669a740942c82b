#include "models/norm_importance.h"

#include <numeric>
#include <optional>
#include <string>

namespace bitlathe {

NormImportance::NormImportance(const GgufModel& model) : roles_(model) {
  for (const StoredTensor& tensor : model.tensors) tensors_[tensor.name] = &tensor;
}

std::vector<float> NormImportance::for_tensor(const StoredTensor& tensor) const {
  const std::optional<std::string> norm = roles_.norm_before(tensor.name);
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
