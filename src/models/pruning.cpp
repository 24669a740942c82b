#include "models/pruning.h"

#include <algorithm>
#include <iterator>

#include "core/fail.h"
#include "models/roles.h"

namespace bitlathe {
namespace {

/// `entry` has a number for each layer.
GgufEntry without_layers(GgufEntry entry, const std::set<int>& dropped) {
  const std::size_t width = gguf_type_bytes(entry.type);
  for (auto layer = dropped.rbegin(); layer != dropped.rend(); ++layer) {
    const std::size_t at = static_cast<std::size_t>(*layer) * width;
    if (at < entry.bytes.size()) entry.bytes.erase(at, width);
  }
  entry.array_length = entry.bytes.size() / width;
  return entry;
}

/// Whether some layers may differ from the others, with no list to say which.
bool follows_layer_numbers(const GgufMetadata& metadata, const std::string& prefix) {
  const auto is_list = [&](const GgufEntry& entry) {
    return entry.key == prefix + "attention.sliding_window_pattern" && entry.array_length > 0;
  };
  return prefix == "smollm3." || prefix == "llama4." ||
         metadata.integer(prefix + "full_attention_interval") ||
         (metadata.integer(prefix + "attention.sliding_window").value_or(0) > 0 &&
          std::ranges::none_of(metadata.entries(), is_list));
}

}  // namespace

std::optional<std::string> name_after_pruning(const std::string& name,
                                              const std::set<int>& dropped) {
  const int layer = GgufRoles::layer(name);
  if (layer < 0) return name;
  if (dropped.contains(layer)) return std::nullopt;
  const LayeredName parts(name);
  return fmt::format("{}{}{}", parts.head,
                     layer - std::distance(dropped.begin(), dropped.lower_bound(layer)),
                     parts.tail);
}

std::vector<GgufEntry> prune_layers(GgufModel& model, const std::set<int>& dropped) {
  if (dropped.empty()) return {};
  std::vector<StoredTensor> kept;
  std::vector<std::size_t> kept_before;
  int depth = 0;
  for (StoredTensor& tensor : model.tensors) {
    depth = std::max(depth, std::min(GgufRoles::layer(tensor.name), INT32_MAX - 1) + 1);
    kept_before.push_back(kept.size());
    if (auto name = name_after_pruning(tensor.name, dropped))
      kept.emplace_back(std::move(tensor)).name = std::move(*name);
  }
  kept_before.push_back(kept.size());
  for (std::size_t& start : model.part_starts) start = kept_before[start];
  model.tensors = std::move(kept);

  const auto left = depth - std::distance(dropped.begin(), dropped.lower_bound(depth));
  if (left == 0) {
    fail(ErrorCode::InvalidArgument, "--prune-layers would leave none of the model's {} layers",
         depth);
  }
  if (*dropped.rbegin() >= depth) {
    model.warnings.push_back(
        fmt::format("--prune-layers names layer {}, and the model's are 0 to {}", *dropped.rbegin(),
                    depth - 1));
  }
  const std::string prefix = model.metadata.text("general.architecture").value_or("") + ".";
  GgufMetadata changed;
  changed.set(prefix + "block_count", static_cast<std::uint32_t>(left));
  // These count the first layers, and the last.
  for (const bool are_first : {true, false}) {
    const std::string key =
        prefix + (are_first ? "leading_dense_block_count" : "nextn_predict_layers");
    const std::int64_t count = model.metadata.integer(key).value_or(0);
    const auto gone = std::ranges::count_if(dropped, [&](int layer) {
      return layer < depth && (are_first ? layer : depth - 1 - layer) < count;
    });
    if (gone != 0) changed.set(key, static_cast<std::uint32_t>(count - gone));
  }
  if (*dropped.begin() < left && follows_layer_numbers(model.metadata, prefix)) {
    model.warnings.emplace_back(
        "llama.cpp may tell this model's kinds of attention by the layers' numbers, which "
        "--prune-layers changes; drop whole periods of its pattern, or only its last layers");
  }
  for (const GgufEntry& entry : model.metadata.entries()) {
    // The sections of rotary dimensions are four numbers, at any depth.
    if (entry.key.starts_with(prefix) && entry.array_length == static_cast<std::size_t>(depth) &&
        entry.type != GgufType::String && !entry.key.ends_with("_sections"))
      changed.put(without_layers(entry, dropped));
  }
  return {changed.entries().begin(), changed.entries().end()};
}

}  // namespace bitlathe
