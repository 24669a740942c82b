#include "models/sources/weight_source.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "core/fail.h"
#include "files/io/limits.h"
#include "files/io/paths.h"
#include "files/safetensors/safetensors.h"
#include "models/smoothing.h"
#include "models/sources/packed_weights.h"

namespace bitlathe {
namespace {

bool has_tokenizer(const std::filesystem::path& folder) {
  const auto has = [&](const char* name) { return is_present(folder / name); };
  return has("tokenizer_config.json") &&
         (has("tokenizer.json") || has("tokenizer.model") || has("vocab.json") || has("vocab.txt"));
}

}  // namespace

WeightSource::WeightSource(ModelConfig& config, std::span<const std::filesystem::path> adapters)
    : config_(config),
      format_(read_source_format(config)),
      adapters_(open_adapters(config.folder(), adapters, warnings_)) {
  for (const Adapter& adapter : adapters_) {
    if (const std::optional<std::size_t> tokens = vocabulary_of(adapter)) {
      if (*tokens > limits::kVocabulary) {
        fail(ErrorCode::LimitExceeded, "{} has an embedding of {} tokens; the limit is {}",
             adapter.folder.string(), *tokens, limits::kVocabulary);
      }
      config.set_vocabulary_size(*tokens);
    }
    // Fine-tuning often adds tokens or a chat template, and trainers save them here.
    if (has_tokenizer(adapter.folder)) config.set_tokenizer_folder(adapter.folder);
  }
  std::error_code ignored;
  if (!std::filesystem::equivalent(config.tokenizer_folder(), config.folder(), ignored)) {
    warnings_.push_back(fmt::format("the tokenizer and chat template are the adapter's, from {}",
                                    config.tokenizer_folder().string()));
  }
}

CheckpointWeights WeightSource::read(bool with_tower, GgufModel& model) const {
  const std::filesystem::path& folder = config_.folder();
  SafetensorsModel stored = read_safetensors(folder);
  if (stored.files.front().filename() == kAdapterWeightsName) {
    fail(ErrorCode::Unsupported,
         "{} holds an adapter, and none of its base model's weights; give the base model as the "
         "input, and the adapter as --lora",
         folder.string());
  }
  model.files.insert(model.files.end(), stored.files.begin(), stored.files.end());
  model.warnings.insert(model.warnings.end(), warnings_.begin(), warnings_.end());
  if (stored.metadata.contains(std::string(kSmoothedKey)))
    model.metadata.set_flag(kSmoothedKey, true);
  if (format_) {
    if (std::ranges::count(model.files, format_->file) == 0) model.files.push_back(format_->file);
    unpack_weights(*format_, stored.tensors, model.warnings);
  }
  CheckpointWeights weights(config_, std::move(stored.tensors));
  for (const Adapter& adapter : adapters_) {
    model.files.push_back(adapter.folder / kAdapterConfigName);
    model.files.push_back(adapter.folder / kAdapterWeightsName);
    merge_adapter(adapter, config_, with_tower, weights, model.warnings);
  }
  return weights;
}

}  // namespace bitlathe
