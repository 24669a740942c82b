#include "models/tokenizer.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <optional>
#include <unordered_map>
#include <utility>

#include "core/fail.h"
#include "core/text.h"
#include "files/io/limits.h"
#include "files/io/paths.h"
#include "files/stored/checks.h"
#include "models/vocabulary.h"

namespace bitlathe {
namespace {

namespace fs = std::filesystem;

/// Whatever the file says, llama.cpp stops at a token with one of these texts.
constexpr std::string_view kKnownStops[] = {"<|endoftext|>", "<|end_of_text|>", "<|eot_id|>",
                                            "<|eom_id|>",    "<|im_end|>",      "<|end|>"};

/// The items of a list, or the value alone.
std::vector<Json> one_or_many(const Json& value) {
  return value && !value.is_array() ? std::vector{value} : value.items();
}

/// The post-processor's list of what goes around a text, if it has one.
Json find_template(const Json& processor) {
  for (const Json& step : processor["processors"].items()) {
    if (Json found = find_template(step)) return found;
  }
  return processor["single"];
}

class TokenizerConverter {
 public:
  TokenizerConverter(fs::path folder, const ModelConfig& config, GgufModel& model)
      : folder_(std::move(folder)),
        config_(config),
        model_(model),
        settings_(json_if_present("tokenizer_config.json")),
        special_map_(json_if_present("special_tokens_map.json")),
        vocabulary_(config.vocabulary_size()) {}

  void convert() {
    read_vocabulary();
    index_tokens();
    describe_special_tokens();
    describe_vocabulary();
    describe_chat_templates();
    model_.warnings.insert(model_.warnings.end(), vocabulary_.warnings.begin(),
                           vocabulary_.warnings.end());
  }

 private:
  [[nodiscard]] bool has(const fs::path& name) const { return is_present(folder_ / name); }
  const fs::path& use(const fs::path& name) { return model_.files.emplace_back(folder_ / name); }
  Json json_if_present(const char* name) { return has(name) ? Json::read(use(name)) : Json(); }

  /// As Python reads text: CRLF and CR are newlines.
  std::string read_text(const fs::path& name) {
    constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
    std::string text = InputFile(use(name)).contents(limits::kJsonBytes);
    if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
    // Quoting replaces whatever is not UTF-8.
    if (text.find('\0') != std::string::npos ||
        Json::parse(json_quoted(text), name.string()).text() != text) {
      fail(ErrorCode::BadFile, "{} is not UTF-8 text; save it as that", (folder_ / name).string());
    }
    return replaced(replaced(text, "\r\n", "\n"), "\r", "\n");
  }

  void read_vocabulary() {
    if (has("tokenizer.json")) {
      const Json tokenizer = Json::read(use("tokenizer.json"));
      read_tokenizer_json(tokenizer, vocabulary_);
      template_ = find_template(tokenizer["post_processor"]);
    } else if (has("tokenizer.model")) {
      read_sentencepiece(use("tokenizer.model"), vocabulary_);
      vocabulary_.adds_space = settings_["add_prefix_space"].flag_or(vocabulary_.adds_space);
      adds_bos_by_default_ = true;
    } else if (has("vocab.json") && has("merges.txt")) {
      vocabulary_.splitter = splitter_of_class();
      const Json vocab = Json::read(use("vocab.json"));
      read_vocab_and_merges(vocab, read_text("merges.txt"), vocabulary_);
    } else {
      fail(ErrorCode::BadFile,
           "{} has no tokenizer; copy in the model's tokenizer.json and tokenizer_config.json (or "
           "its tokenizer.model, or vocab.json and merges.txt)",
           folder_.string());
    }
    const Json old_list = has("tokenizer.json") ? Json() : json_if_present("added_tokens.json");
    for (const auto& [text, id] : old_list.members()) vocabulary_.add(id.count(), text, {});
    for (const auto& [number, token] : settings_["added_tokens_decoder"].members()) {
      std::size_t id = 0;
      std::from_chars(number.data(), number.data() + number.size(), id);
      if (std::to_string(id) != number) {
        token.refuse(ErrorCode::BadFile, "its key must be a token's id");
      }
      vocabulary_.add(id, token["content"].text(), token);
    }
  }

  /// Without a tokenizer.json, the Python class decides how text is split.
  [[nodiscard]] std::string_view splitter_of_class() const {
    const std::string_view name = settings_["tokenizer_class"].text_or(config_.model_type());
    const std::string lower = lower_case(name);
    if (!settings_["add_prefix_space"].flag_or(false)) {
      if (lower.starts_with("gpt2")) return "gpt-2";
      if (lower.starts_with("qwen")) return "qwen2";
    }
    fail(
        ErrorCode::Unsupported,
        "{} does not say how its \"{}\" tokenizer splits text; load it in transformers and save it "
        "again, which writes a tokenizer.json",
        folder_.string(), name);
  }

  /// llama.cpp needs a different text for every row of the embedding.
  void index_tokens() {
    ids_.reserve(vocabulary_.tokens.size());
    for (std::uint32_t id = 0; Token& token : vocabulary_.tokens) {
      if (token.text.empty()) token = {fmt::format("[PAD{}]", id), TokenType::Unused, kLowestScore};
      if (const auto [earlier, is_new] = ids_.emplace(token.text, id++); !is_new) {
        fail(ErrorCode::BadFile,
             "{}: the tokenizer gives {} the ids {} and {}; it can have only one", folder_.string(),
             json_quoted(token.text), earlier->second, id - 1);
      }
    }
  }

  [[nodiscard]] std::optional<std::uint32_t> id_of_text(const Json& token) const {
    if (!token) return std::nullopt;
    const auto found = ids_.find(token.is_object() ? token["content"].text() : token.text());
    return found == ids_.end() ? std::nullopt : std::optional(found->second);
  }

  /// Configs also hold ids that mean "none", such as -1.
  [[nodiscard]] std::vector<std::uint32_t> ids_in(const Json& numbers) const {
    std::vector<std::uint32_t> ids;
    for (const Json& number : one_or_many(numbers)) {
      if (number.number() >= 0 && number.count() < vocabulary_.tokens.size()) {
        ids.push_back(static_cast<std::uint32_t>(number.count()));
      }
    }
    return ids;
  }

  /// `role` is such as "bos".
  [[nodiscard]] std::optional<std::uint32_t> special_id(const std::string& role) const {
    if (const auto id = id_of_text(settings_[role + "_token"])) return id;
    if (const auto id = id_of_text(special_map_[role + "_token"])) return id;
    const std::vector<std::uint32_t> ids = ids_in(config_[role + "_token_id"]);
    return ids.empty() ? std::nullopt : std::optional(ids[0]);
  }

  void describe_special_tokens() {
    std::optional<std::uint32_t> bos = special_id("bos");
    const std::optional<std::uint32_t> eos = special_id("eos");
    bool adds_bos = settings_["add_bos_token"].flag_or(adds_bos_by_default_);
    bool adds_eos = settings_["add_eos_token"].flag_or(false);
    if (const std::vector<Json> parts = template_.items(); !parts.empty()) {
      const auto before = id_of_text(parts.front()["SpecialToken"]["id"]);
      const auto after = id_of_text(parts.back()["SpecialToken"]["id"]);
      adds_bos = before.has_value();
      adds_eos = after && after == eos;
      if (before) bos = before;
      if (parts.size() != 1U + adds_bos + adds_eos) {
        model_.warnings.emplace_back(
            "the tokenizer puts tokens around a text that llama.cpp will not: it adds only BOS and "
            "EOS");
      }
    }
    if (!eos) {
      model_.warnings.emplace_back("the checkpoint names no end-of-text token (eos_token)");
    }
    // Without a BOS, llama.cpp would take some ordinary token for it.
    set_special("bos", bos ? bos : eos);
    set_special("eos", eos);
    set_special("unknown", special_id("unk"));
    set_special("padding", special_id("pad"));
    model_.metadata.set_flag("tokenizer.ggml.add_bos_token", adds_bos && bos);
    model_.metadata.set_flag("tokenizer.ggml.add_eos_token", adds_eos && eos);
    describe_other_stops(eos);
  }

  /// Chat models often stop at more tokens than one, and GGUF has two more keys for them.
  void describe_other_stops(std::optional<std::uint32_t> eos) {
    const Json listed = json_if_present("generation_config.json")["eos_token_id"];
    std::vector<std::string_view> free_keys = {"eom", "eot"};
    for (const std::uint32_t id : ids_in(listed ? listed : config_["eos_token_id"])) {
      const Token& token = vocabulary_.tokens[id];
      if (id == eos || token.type != TokenType::Control || free_keys.empty() ||
          std::ranges::count(kKnownStops, token.text) != 0) {
        continue;
      }
      set_special(free_keys.back(), id);
      free_keys.pop_back();
    }
  }

  void set_special(std::string_view role, std::optional<std::uint32_t> id) {
    if (!id) return;
    model_.metadata.set(fmt::format("tokenizer.ggml.{}_token_id", role), *id);
    // In transformers, naming a token for a role makes it special. A borrowed letter is left be.
    Token& token = vocabulary_.tokens[*id];
    if (token.type == TokenType::Normal && token.text.starts_with('<') &&
        token.text.ends_with('>')) {
      token.type = TokenType::Control;
    }
  }

  void describe_vocabulary() {
    std::vector<std::string_view> texts;
    std::vector<std::int32_t> types;
    std::vector<float> scores;
    for (const Token& token : vocabulary_.tokens) {
      texts.emplace_back(token.text);
      types.push_back(static_cast<std::int32_t>(token.type));
      scores.push_back(token.score);
    }
    GgufMetadata& metadata = model_.metadata;
    const bool byte_level = !vocabulary_.splitter.empty();
    metadata.set("tokenizer.ggml.model", byte_level ? "gpt2" : "llama");
    metadata.set("tokenizer.ggml.pre", byte_level ? vocabulary_.splitter : "default");
    metadata.set_array("tokenizer.ggml.tokens", texts);
    metadata.set_array("tokenizer.ggml.token_type", types);
    if (byte_level) {
      texts.assign(vocabulary_.merges.begin(), vocabulary_.merges.end());
      metadata.set_array("tokenizer.ggml.merges", texts);
    } else {
      metadata.set_array("tokenizer.ggml.scores", scores);
      metadata.set_flag("tokenizer.ggml.add_space_prefix", vocabulary_.adds_space);
    }
  }

  /// By name. As in transformers, .jinja files come before the templates in JSON.
  std::map<std::string, std::string> read_chat_templates() {
    std::map<std::string, std::string> templates;
    if (has("chat_template.jinja")) templates["default"] = read_text("chat_template.jinja");
    for (const fs::path& path : files_ending_in(folder_ / "additional_chat_templates", ".jinja")) {
      templates[path.stem().string()] = read_text(path.parent_path().filename() / path.filename());
    }
    if (!templates.empty()) return templates;
    Json listed = settings_["chat_template"];
    if (!listed) listed = json_if_present("chat_template.json")["chat_template"];
    for (const Json& item : one_or_many(listed)) {
      const std::string name(item.is_object() ? item["name"].text() : "default");
      templates[name] = item.is_object() ? item["template"].text() : item.text();
    }
    return templates;
  }

  void describe_chat_templates() {
    const std::map<std::string, std::string> templates = read_chat_templates();
    check_limit(folder_, templates.size(), limits::kChatTemplates, "chat templates");
    std::vector<std::string_view> names;
    for (const auto& [name, text] : templates) {
      const std::string key = "tokenizer.chat_template" + (name == "default" ? "" : "." + name);
      check_limit(folder_, key.size(), limits::kNameBytes, "bytes in a chat template's name");
      check_limit(folder_, text.size(), limits::kGgufStringBytes, "bytes in a chat template");
      model_.metadata.set(key, text);
      if (name != "default") names.emplace_back(name);
    }
    if (!names.empty()) model_.metadata.set_array("tokenizer.chat_templates", names);
  }

  fs::path folder_;
  const ModelConfig& config_;
  GgufModel& model_;
  Json settings_;
  Json special_map_;
  Json template_;
  Vocabulary vocabulary_;
  std::unordered_map<std::string_view, std::uint32_t> ids_;
  bool adds_bos_by_default_ = false;
};

}  // namespace

void describe_tokenizer(const fs::path& folder, const ModelConfig& config, GgufModel& model) {
  TokenizerConverter(folder, config, model).convert();
}

}  // namespace bitlathe
