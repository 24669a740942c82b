#include "models/folds.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "models/roles.h"

namespace bitlathe {
namespace {

/// 0 if the metadata does not say.
std::size_t value_head_size(const GgufMetadata& metadata, std::size_t columns) {
  const std::string prefix = metadata.text("general.architecture").value_or("") + ".attention.";
  const std::int64_t heads = metadata.integer(prefix + "head_count").value_or(0);
  const std::int64_t usual = heads > 0 ? static_cast<std::int64_t>(columns) / heads : 0;
  return static_cast<std::size_t>(
      std::max<std::int64_t>(metadata.integer(prefix + "value_length").value_or(usual), 0));
}

bool takes_scales(const StoredTensor& tensor) {
  const DType dtype = tensor.meta.dtype();
  return tensor.meta.numel() != 0 && !tensor.meta.shape().empty() &&
         (dtype == DType::F32 || dtype == DType::F16 || dtype == DType::BF16);
}

/// Empty if the tensors' types or shapes do not fit.
std::optional<Fold> fold_of(const GgufModel& model, const GgufRoles& roles,
                            std::vector<std::size_t> makers, std::vector<std::size_t> readers) {
  const auto all_of = [&](const std::vector<std::size_t>& indices, const auto& holds) {
    return std::ranges::all_of(indices, [&](std::size_t i) { return holds(model.tensors[i]); });
  };
  if (!all_of(makers, takes_scales) || !all_of(readers, takes_scales)) return std::nullopt;
  const StoredTensor& reader = model.tensors[readers.front()];
  const std::size_t channels = model.tensors[makers.front()].meta.shape().front();
  const std::size_t columns = reader.meta.row_length();
  const bool has_heads = roles.role(reader.name) == Role::AttentionOutput;
  const std::size_t run = has_heads ? value_head_size(model.metadata, columns) : channels;
  const auto makes = [&](const StoredTensor& tensor) {
    return tensor.meta.shape().size() <= 2 && tensor.meta.shape().front() == channels;
  };
  const auto reads = [&](const StoredTensor& tensor) {
    return tensor.meta.row_length() == columns;
  };
  if (run == 0 || channels % run != 0 ||
      (has_heads ? columns % channels != 0 : columns != channels) || !all_of(makers, makes) ||
      !all_of(readers, reads))
    return std::nullopt;
  return Fold{std::move(makers), std::move(readers), channels, run, columns / channels, 0};
}

}  // namespace

Folds::Folds(const GgufModel& model) {
  const GgufRoles roles(model);
  std::map<std::string_view, std::size_t> index_of;
  std::map<std::string, std::vector<std::size_t>> readers_of;
  std::set<int> unknown_layers;
  for (std::size_t i = 0; i < model.tensors.size(); ++i) {
    const StoredTensor& tensor = model.tensors[i];
    index_of[tensor.name] = i;
    if (const std::optional<std::string> maker = roles.maker_of_inputs(tensor.name)) {
      readers_of[*maker].push_back(i);
    } else if (tensor.meta.shape().size() > 1 && !roles.reads_no_fold(tensor.name)) {
      unknown_layers.insert(GgufRoles::layer(tensor.name));
    }
  }
  for (auto& [maker, readers] : readers_of) {
    if (!index_of.contains(maker + ".weight") || unknown_layers.contains(GgufRoles::layer(maker)))
      continue;
    std::vector<std::size_t> makers = {index_of.at(maker + ".weight")};
    if (index_of.contains(maker + ".bias")) makers.push_back(index_of.at(maker + ".bias"));
    std::optional<Fold> fold = fold_of(model, roles, std::move(makers), std::move(readers));
    if (!fold) continue;
    fold->first_channel = channels;
    channels += fold->channels;
    all.push_back(std::move(*fold));
  }
}

}  // namespace bitlathe
