// A checkpoint's config.json, checked against what llama.cpp can run.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string_view>

#include "files/gguf/gguf.h"
#include "files/io/json.h"
#include "models/families.h"

namespace bitlathe {

/// Ends the message for a checkpoint that only llama.cpp's own converter may handle.
inline constexpr std::string_view kConverterRoute =
    "convert it with llama.cpp's `convert_hf_to_gguf.py --outtype bf16`, then quantize that GGUF "
    "file with bitlathe";

class ModelConfig {
 public:
  /// Refuses other families, and checkpoints that are already quantized.
  explicit ModelConfig(const std::filesystem::path& folder);

  [[nodiscard]] const Family& family() const { return *family_; }
  [[nodiscard]] std::size_t layers() const { return layers_; }
  [[nodiscard]] std::size_t size_of(Dim dim) const;
  /// The config's value, or the family's default if the key is missing.
  Json operator[](std::string_view key) const;

  /// Adds the architecture's keys, any tensor that is computed from the config, and warnings.
  /// Refuses settings that llama.cpp would run as something else.
  void describe_in(GgufModel& model) const;

 private:
  void check_settings(GgufModel& model) const;
  void describe_rotation(GgufModel& model) const;
  void describe_yarn(const Json& rope, GgufModel& model) const;
  [[nodiscard]] StoredTensor llama3_frequencies(const Json& rope, double base) const;
  [[nodiscard]] std::size_t original_positions(const Json& rope) const;
  /// `name` within the architecture's keys.
  [[nodiscard]] std::string key(std::string_view name) const;

  Json config_;
  Json defaults_;
  const Family* family_ = nullptr;
  std::size_t layers_ = 0;
  std::size_t vocabulary_ = 0;
  std::size_t positions_ = 0;
  std::size_t width_ = 0;
  std::size_t feed_forward_ = 0;
  std::size_t heads_ = 0;
  std::size_t key_heads_ = 0;
  std::size_t head_size_ = 0;
};

}  // namespace bitlathe
