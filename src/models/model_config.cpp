#include "models/model_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "core/fail.h"
#include "files/io/limits.h"
#include "files/io/paths.h"

namespace bitlathe {
namespace {

Json read_config(const std::filesystem::path& folder) {
  if (is_present(folder / "config.json")) return Json::read(folder / "config.json");
  if (is_present(folder / "adapter_config.json")) {
    fail(ErrorCode::Unsupported,
         "{} holds an adapter, not a whole model; give its base model ({:.200}) as the input, and "
         "the adapter as --lora",
         folder.string(),
         Json::read(folder / "adapter_config.json")["base_model_name_or_path"].text_or("unnamed"));
  }
  fail(ErrorCode::BadFile,
       "{} has no config.json; a GGUF file is made from a whole checkpoint, with its config and "
       "tokenizer, or from another GGUF file",
       folder.string());
}

}  // namespace

float positive(const Json& value) {
  const double number = value.number();
  if (number < 1e-30 || number > 1e30) {
    value.refuse(ErrorCode::BadFile, "a number above 0 that fits in a float is needed");
  }
  return static_cast<float>(number);
}

void refuse_setting(const Json& setting, std::string_view runs) {
  setting.refuse(ErrorCode::Unsupported,
                 fmt::format("llama.cpp runs this family only with {}, so a GGUF file would be "
                             "another model",
                             runs));
}

Settings::Settings(Json values, std::string_view defaults) : values_(std::move(values)) {
  add_defaults(defaults);
}

Json Settings::operator[](std::string_view key) const {
  if (key.ends_with("_token_id") && !values_[key] && outer_[key]) return outer_[key];
  if (values_.has(key)) return values_[key];
  for (const Json& defaults : defaults_) {
    if (defaults.has(key)) return defaults[key];
  }
  return values_[key];
}

void Settings::add_defaults(std::string_view defaults) {
  defaults_.insert(defaults_.begin(), Json::parse(defaults, "the defaults of config.json"));
}

std::size_t Settings::size(std::string_view key, std::size_t most) const {
  return (*this)[key].count(1, most);
}

std::size_t Settings::size_or(std::string_view key, std::size_t otherwise) const {
  return (*this)[key] ? size(key) : otherwise;
}

bool Settings::flag(std::string_view key) const { return (*this)[key].flag_or(false); }

void Settings::require_flag(std::string_view key, bool value) const {
  if ((*this)[key].flag_or(value) != value) refuse_setting((*this)[key], fmt::to_string(value));
}

void Settings::require_number(std::string_view key, double value) const {
  if ((*this)[key].number_or(value) != value) refuse_setting((*this)[key], fmt::to_string(value));
}

void Settings::require_text(std::string_view key,
                            std::initializer_list<std::string_view> spellings) const {
  const Json setting = (*this)[key];
  if (setting && std::ranges::count(spellings, setting.text()) == 0) {
    refuse_setting(setting, *spellings.begin());
  }
}

ModelConfig::ModelConfig(const std::filesystem::path& folder)
    : Settings(read_config(folder), "{}"),
      folder_(folder),
      family_(find_family(values_["model_type"].text_or(""))) {
  if (family_ == nullptr) {
    values_["model_type"].refuse(ErrorCode::Unsupported,
                                 fmt::format("bitlathe reads {} checkpoints; for any other, {}",
                                             family_names(), kConverterRoute));
  }
  outer_ = values_;
  if (outer_["text_config"]) values_ = outer_["text_config"];
  add_defaults(family_->defaults);
}

bool ModelConfig::may_be_tied() const {
  constexpr std::string_view kTied = "tie_word_embeddings";
  // Mistral 3 alone has an outer default that differs from its text model's.
  return flag(kTied) || top()[kTied].flag_or(model_type() == "mistral3");
}

std::size_t ModelConfig::vocabulary_size() const {
  return vocabulary_size_ != 0 ? vocabulary_size_ : size("vocab_size", limits::kVocabulary);
}

}  // namespace bitlathe
