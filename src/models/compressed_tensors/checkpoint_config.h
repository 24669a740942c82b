#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "bitlathe/dtype.h"
#include "files/io/json.h"
#include "models/compressed_tensors/loader_limits.h"

namespace bitlathe {

/// The config.json of a checkpoint of any family.
class CheckpointConfig {
 public:
  explicit CheckpointConfig(const std::filesystem::path& folder);

  [[nodiscard]] Json model_type() const { return config_["model_type"]; }
  [[nodiscard]] LoaderLimits limits() const;
  /// Throws if it is quantized already, or cannot be in this format.
  void require_quantizable() const;
  /// Whether its output layer may be its table of tokens.
  [[nodiscard]] bool may_tie_embeddings() const;
  /// The type of the model's scales once it is loaded, for a weight stored as `stored`.
  [[nodiscard]] DType loaded_type(DType stored) const;
  /// Its text with this JSON as its quantization_config, or with none if that is empty. A `dtype`
  /// replaces its own.
  [[nodiscard]] std::string with_quantization(std::string_view quantization,
                                              std::string_view dtype = {}) const;

 private:
  Json config_;
};

}  // namespace bitlathe
