// PEFT adapters, and the model that each makes of its base.
#pragma once

#include <deque>
#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "models/checkpoint_weights.h"
#include "models/sources/adapter_config.h"

namespace bitlathe {

/// What an adapter holds for one module. With `a` [rank, inputs] and `b` [outputs, rank], LoRA adds
/// a multiple of b * a to the weight.
struct AdaptedModule {
  std::optional<StoredTensor> a;
  std::optional<StoredTensor> b;
  /// An embedding's inputs are its tokens, so its weight is stored inputs by outputs.
  bool is_embedding = false;
  std::optional<StoredTensor> b_bias;
  /// DoRA's length for each output's weights.
  std::optional<StoredTensor> magnitudes;
  /// New rows, for the config's trainable_token_indices.
  std::optional<StoredTensor> token_rows;
};

struct Adapter {
  /// Reads the config, and the names and shapes of the tensors.
  explicit Adapter(const std::filesystem::path& adapter_folder);

  std::filesystem::path folder;
  AdapterConfig config;
  /// Names are PyTorch's, with a ".base_layer" for each wrapper that lies around this one.
  std::map<std::string, AdaptedModule> modules;
  /// Tensors of the base that were saved whole. A tensor that is tied to one changes with it.
  std::deque<StoredTensor> overwritten;
  /// Those of modules_to_save, which PEFT copies before it trains them, so that a tie is cut.
  std::deque<StoredTensor> copied;
};

/// The adapter that lies beside the checkpoint, if there is one, and then those of `folders`.
std::vector<Adapter> open_adapters(const std::filesystem::path& checkpoint,
                                   std::span<const std::filesystem::path> folders,
                                   std::vector<std::string>& warnings);

/// The rows of the token embedding, if the adapter holds a whole one.
std::optional<std::size_t> vocabulary_of(const Adapter& adapter);

/// Without `with_tower`, the part of the adapter that is the vision tower's is left out.
void merge_adapter(const Adapter& adapter, const ModelConfig& config, bool with_tower,
                   CheckpointWeights& weights, std::vector<std::string>& warnings);

}  // namespace bitlathe
