#include "models/tokenizers/tokenizer_files.h"

#include "core/fail.h"
#include "core/text.h"
#include "files/io/limits.h"
#include "files/io/paths.h"
#include "files/io/utf8.h"

namespace bitlathe {

namespace fs = std::filesystem;

TokenizerFiles::TokenizerFiles(const ModelConfig& model_config, std::vector<fs::path>& used)
    : config(model_config), used_(used), settings_(json_if_present("tokenizer_config.json")) {}

bool TokenizerFiles::has(const fs::path& name) const {
  return is_present(config.tokenizer_folder() / name);
}

fs::path TokenizerFiles::use(const fs::path& name) {
  return used_.emplace_back(config.tokenizer_folder() / name);
}

Json TokenizerFiles::json_if_present(const char* name) {
  return has(name) ? Json::read(use(name)) : Json();
}

Json TokenizerFiles::model_json_if_present(const char* name) {
  const fs::path path = config.folder() / name;
  return is_present(path) ? Json::read(used_.emplace_back(path)) : Json();
}

std::string TokenizerFiles::read_text(const fs::path& name) {
  const fs::path path = use(name);
  std::string text = InputFile(path).contents(limits::kJsonBytes);
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  if (!is_utf8_text(text)) {
    fail(ErrorCode::BadFile, "{} is not UTF-8 text; save it as that", path.string());
  }
  return replaced(replaced(text, "\r\n", "\n"), "\r", "\n");
}

std::string TokenizerFiles::class_name() const {
  const std::string_view in_config = config.top()["tokenizer_class"].text_or(config.model_type());
  std::string name = lower_case(settings_["tokenizer_class"].text_or(in_config));
  std::erase_if(name, [](char c) { return c == '-' || c == '_'; });
  return name;
}

std::vector<Json> one_or_many(const Json& value) {
  return value && !value.is_array() ? std::vector{value} : value.items();
}

std::map<std::string, std::string> read_chat_templates(TokenizerFiles& files) {
  const fs::path more = "additional_chat_templates";
  std::map<std::string, std::string> templates;
  if (files.has("chat_template.jinja")) {
    templates["default"] = files.read_text("chat_template.jinja");
  }
  for (const fs::path& path : files_ending_in(files.config.tokenizer_folder() / more, ".jinja")) {
    templates[path.stem().string()] = files.read_text(more / path.filename());
  }
  if (!templates.empty()) return templates;
  Json listed = files.settings()["chat_template"];
  if (!listed) listed = files.json_if_present("chat_template.json")["chat_template"];
  for (const Json& item : one_or_many(listed)) {
    const std::string name(item.is_object() ? item["name"].text() : "default");
    templates[name] = item.is_object() ? item["template"].text() : item.text();
  }
  return templates;
}

}  // namespace bitlathe
