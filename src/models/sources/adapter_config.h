// PEFT's adapter_config.json.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "files/io/json.h"

namespace bitlathe {

inline constexpr std::string_view kAdapterConfigName = "adapter_config.json";
inline constexpr std::string_view kAdapterWeightsName = "adapter_model.safetensors";
inline constexpr std::string_view kAdapterPickleName = "adapter_model.bin";
/// Ends the message for an adapter that only PEFT can merge.
inline constexpr std::string_view kPeftRoute =
    "merge it with PEFT (merge_and_unload), save the model, and quantize that";

/// Modules are named as in PyTorch: "model.layers.0.self_attn.q_proj".
class AdapterConfig {
 public:
  /// Refuses, by name, the kinds of adapter that cannot be merged.
  explicit AdapterConfig(const std::filesystem::path& folder);

  Json operator[](std::string_view key) const { return settings_[key]; }

  [[nodiscard]] std::size_t rank(const std::string& module) const;
  /// What the product of the two factors is multiplied by.
  [[nodiscard]] float scale(const std::string& module) const;
  /// Whether a list such as modules_to_save names it.
  [[nodiscard]] bool lists(std::string_view key, std::string_view module) const;
  /// Of keys that are set, and that bitlathe does not know.
  [[nodiscard]] std::vector<std::string> warnings() const;

 private:
  struct Pattern {
    std::function<bool(const std::string&)> matches;
    Json value;
  };

  static std::vector<Pattern> read_patterns(const Json& setting);
  [[nodiscard]] Json value_for(const std::vector<Pattern>& patterns, const std::string& module,
                               std::string_view otherwise) const;

  Json settings_;
  std::vector<Pattern> ranks_;
  std::vector<Pattern> alphas_;
};

}  // namespace bitlathe
