// The files and settings that a checkpoint's tokenizer is read from.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "models/model_config.h"

namespace bitlathe {

class TokenizerFiles {
 public:
  /// Each file that is used is added to `used`.
  TokenizerFiles(const ModelConfig& model_config, std::vector<std::filesystem::path>& used);

  [[nodiscard]] bool has(const std::filesystem::path& name) const;
  /// The file's whole path.
  std::filesystem::path use(const std::filesystem::path& name);
  Json json_if_present(const char* name);
  /// The same for a file of the model, which stays the base's when an adapter brings a tokenizer.
  Json model_json_if_present(const char* name);
  /// As Python reads text: CRLF and CR are newlines.
  std::string read_text(const std::filesystem::path& name);

  /// tokenizer_config.json.
  [[nodiscard]] const Json& settings() const { return settings_; }
  /// The tokenizer's class in transformers, or else the model_type that chooses it. In lower case
  /// and without punctuation, so that both "XLMRobertaTokenizer" and "xlm-roberta" start with
  /// "xlmroberta".
  [[nodiscard]] std::string class_name() const;

  const ModelConfig& config;

 private:
  std::vector<std::filesystem::path>& used_;
  Json settings_;
};

/// The items of a list, or the value alone.
std::vector<Json> one_or_many(const Json& value);

/// By name. As in transformers, .jinja files come before the templates in JSON.
std::map<std::string, std::string> read_chat_templates(TokenizerFiles& files);

}  // namespace bitlathe
