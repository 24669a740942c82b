// A checkpoint as it was published, quantized or not, with its adapters.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "files/gguf/gguf.h"
#include "models/sources/adapter.h"
#include "models/sources/source_format.h"

namespace bitlathe {

class WeightSource {
 public:
  /// Needs none of the checkpoint's weights, and refuses formats and adapters that it cannot read.
  /// If an adapter brings its own tokens, `config` is told of them.
  WeightSource(ModelConfig& config, std::span<const std::filesystem::path> adapters);

  /// Floats or GGUF blocks, under a plain model's names. Adds to the model's files and warnings.
  [[nodiscard]] CheckpointWeights read(bool with_tower, GgufModel& model) const;

 private:
  const ModelConfig& config_;
  std::optional<SourceFormat> format_;
  std::vector<std::string> warnings_;
  std::vector<Adapter> adapters_;
};

}  // namespace bitlathe
