// A checkpoint's config.json, with the defaults that transformers gives it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "files/io/json.h"
#include "models/family.h"

namespace bitlathe {

/// Ends the message for a checkpoint that only llama.cpp's own converter may handle.
inline constexpr std::string_view kConverterRoute =
    "convert it with llama.cpp's `convert_hf_to_gguf.py --outtype bf16`, then quantize that GGUF "
    "file with bitlathe";

/// llama.cpp keeps sizes in 32 bits.
inline constexpr std::size_t kLargestSize = INT32_MAX;

/// A number above 0 that fits in a float.
float positive(const Json& value);

/// For a setting that llama.cpp would run as something else. `runs` is what it does run.
[[noreturn]] void refuse_setting(const Json& setting, std::string_view runs);

/// One object of a config, such as its text_config or vision_config.
class Settings {
 public:
  /// `defaults` is JSON.
  Settings(Json values, std::string_view defaults);

  /// The config's value, or the default if the key is missing.
  Json operator[](std::string_view key) const;
  /// These go before the defaults that there are.
  void add_defaults(std::string_view defaults);

  /// A whole number from 1 to `most`.
  [[nodiscard]] std::size_t size(std::string_view key, std::size_t most = kLargestSize) const;
  /// `otherwise` if the value is null, or there is none.
  [[nodiscard]] std::size_t size_or(std::string_view key, std::size_t otherwise) const;
  /// False if the value is null, or there is none.
  [[nodiscard]] bool flag(std::string_view key) const;

  /// These refuse any other value. Null and missing values pass.
  void require_flag(std::string_view key, bool value) const;
  void require_number(std::string_view key, double value) const;
  void require_text(std::string_view key, std::initializer_list<std::string_view> spellings) const;

 protected:
  Json values_;
  /// Where token ids may be too.
  Json outer_;

 private:
  std::vector<Json> defaults_;
};

/// The settings of the text model: text_config, or else the whole file.
class ModelConfig : public Settings {
 public:
  /// Refuses unknown families.
  explicit ModelConfig(const std::filesystem::path& folder);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] const Family& family() const { return *family_; }
  /// The whole file, without defaults.
  [[nodiscard]] const Json& top() const { return outer_; }
  /// That of the whole file.
  [[nodiscard]] std::string_view model_type() const { return outer_["model_type"].text(); }
  [[nodiscard]] std::size_t vocabulary_size() const;
  /// Whether the head may be the embedding. A multimodal config says so in either place.
  [[nodiscard]] bool may_be_tied() const;
  /// The checkpoint's folder, or that of an adapter that brings a tokenizer.
  [[nodiscard]] const std::filesystem::path& tokenizer_folder() const { return tokenizer_folder_; }

  /// For an adapter that was trained with other tokens.
  void set_vocabulary_size(std::size_t size) { vocabulary_size_ = size; }
  void set_tokenizer_folder(const std::filesystem::path& folder) { tokenizer_folder_ = folder; }

 private:
  std::filesystem::path folder_;
  std::filesystem::path tokenizer_folder_ = folder_;
  const Family* family_;
  /// 0 leaves it to vocab_size.
  std::size_t vocabulary_size_ = 0;
};

}  // namespace bitlathe
