#include "models/checkpoint_weights.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>

#include "codecs/codec.h"
#include "core/fail.h"
#include "core/text.h"
#include "models/views.h"

namespace bitlathe {
namespace {

std::string without_wrappers(std::string_view name, std::string_view family_prefix) {
  // torch.compile adds the first. Multimodal models nest the next two in either order.
  const auto prefixes =
      std::to_array<std::string_view>({"_orig_mod.", "model.", "language_model.", family_prefix});
  for (std::size_t before = 0; before != name.size();) {
    before = name.size();
    for (const std::string_view prefix : prefixes) {
      if (name.starts_with(prefix)) name.remove_prefix(prefix.size());
    }
  }
  return std::string(name);
}

/// The codes or scales of a quantized weight, without which the model would be another.
bool is_part_of_packed_weight(std::string_view name) {
  const std::string_view last = name.substr(name.rfind('.') + 1);
  return last == "qweight" || last == "weight_packed" || contains(last, "weight_scale") ||
         last == "scale_weight";
}

/// "\"a\", \"b\", \"c\" and 4 more"
std::string some_names(const std::vector<std::string>& names) {
  const std::span shown(names.data(), std::min<std::size_t>(names.size(), 3));
  const std::size_t more = names.size() - shown.size();
  return fmt::format("\"{}\"{}", fmt::join(shown, "\", \""),
                     more == 0 ? "" : fmt::format(" and {} more", more));
}

}  // namespace

CheckpointWeights::CheckpointWeights(const ModelConfig& config, std::vector<StoredTensor> tensors)
    : config_(config) {
  for (StoredTensor& tensor : tensors) {
    // Some versions of transformers saved these buffers.
    if (tensor.name.ends_with(".inv_freq") || tensor.name.ends_with(".position_ids")) continue;
    const std::string name = plain_name(tensor.name);
    if (!entries_.emplace(name, Entry{std::move(tensor)}).second) {
      fail(ErrorCode::BadFile, "{} has \"{}\" twice, with and without a prefix",
           config.folder().string(), name);
    }
  }
}

std::string CheckpointWeights::plain_name(std::string_view stored) const {
  return without_wrappers(stored, config_.family().prefix);
}

void CheckpointWeights::put(const std::string& name, StoredTensor tensor) {
  tensor.name = stored_name(name);
  entries_.insert_or_assign(name, Entry{std::move(tensor)});
}

const StoredTensor* CheckpointWeights::find(const std::string& name) const {
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : &found->second.tensor;
}

bool CheckpointWeights::has_any(const std::string& start) const {
  const auto first = entries_.lower_bound(start);
  return first != entries_.end() && first->first.starts_with(start);
}

StoredTensor CheckpointWeights::take(const std::string& name, const Shape& shape) {
  const auto found = entries_.find(name);
  if (found == entries_.end()) {
    if (!stands_in_ && !name.ends_with(".bias")) refuse_missing(name);
    if (!stands_in_) missing_biases_.push_back(stored_name(name));
    StoredTensor zeros = filled(shape, 0);
    zeros.name = name;
    return zeros;
  }
  found->second.used = true;
  const StoredTensor& tensor = found->second.tensor;
  const CodecKind kind = codec_of(tensor.meta.dtype()).kind;
  if (kind != CodecKind::Float && kind != CodecKind::Block) refuse_packed(tensor);
  if (tensor.meta.shape() != shape) {
    fail(ErrorCode::ShapeMismatch,
         "{}: \"{}\" has the shape {}, and config.json calls for {}; weights and config must be "
         "those of one model",
         config_.folder().string(), tensor.name, tensor.meta.shape(), shape);
  }
  return tensor;
}

void CheckpointWeights::ignore(const std::string& start) {
  for (auto entry = entries_.lower_bound(start);
       entry != entries_.end() && entry->first.starts_with(start); ++entry) {
    entry->second.used = true;
  }
}

void CheckpointWeights::report(std::vector<std::string>& warnings) const {
  std::vector<std::string> unused;
  for (const auto& [name, entry] : entries_) {
    if (entry.used) continue;
    if (is_part_of_packed_weight(name)) refuse_packed(entry.tensor);
    unused.push_back(entry.tensor.name);
  }
  if (!unused.empty()) {
    warnings.push_back(
        fmt::format("left out {}: no part of the {} model that config.json describes",
                    some_names(unused), config_.model_type()));
  }
  if (!missing_biases_.empty()) {
    warnings.push_back(fmt::format("the checkpoint lacks {}; as in transformers, zeros stand in",
                                   some_names(missing_biases_)));
  }
}

void CheckpointWeights::refuse_missing(const std::string& name) const {
  for (const auto& [other, entry] : entries_) {
    if (!entry.used && is_part_of_packed_weight(other)) refuse_packed(entry.tensor);
  }
  fail(ErrorCode::BadFile,
       "{} has no tensor \"{}\", which its config.json calls for; weights and config must be those "
       "of one whole model",
       config_.folder().string(), stored_name(name));
}

void CheckpointWeights::refuse_packed(const StoredTensor& tensor) const {
  fail(ErrorCode::Unsupported,
       "{} has \"{}\" ({}), so it is already quantized, in a way that its config.json does not "
       "describe; start from the F32, F16 or BF16 checkpoint",
       config_.folder().string(), tensor.name, dtype_name(tensor.meta.dtype()));
}

std::string CheckpointWeights::stored_name(const std::string& name) const {
  const std::string start = name.substr(0, name.find('.') + 1);
  if (!has_any(start)) return name;
  const auto neighbour = entries_.lower_bound(start);
  const std::string& stored = neighbour->second.tensor.name;
  return stored.substr(0, stored.size() - neighbour->first.size()) + name;
}

}  // namespace bitlathe
