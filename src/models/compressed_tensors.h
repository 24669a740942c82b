// The compressed-tensors format: a Hugging Face checkpoint whose config.json says which modules are
// quantized, and how.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "bitlathe/scheme.h"
#include "files/stored/stored_tensor.h"

namespace bitlathe {

/// A checkpoint's config.json, and what lies beside it.
class CheckpointConfig {
 public:
  /// Refuses one that is quantized already.
  explicit CheckpointConfig(const std::filesystem::path& folder);

  /// The type of the model's scales once it is loaded, for a weight stored as `stored`.
  [[nodiscard]] DType loaded_type(DType stored) const { return dtype_.value_or(stored); }
  /// Its text, with a description of these schemes for the modules of these names.
  [[nodiscard]] std::string with_quantization(const std::map<std::string, Scheme>& modules) const;
  /// The tokenizer and whatever else is neither weights nor the config, relative to the folder.
  [[nodiscard]] std::vector<std::filesystem::path> other_files() const;

 private:
  std::filesystem::path folder_;
  std::string text_;
  std::string model_type_;
  std::optional<DType> dtype_;
};

}  // namespace bitlathe
