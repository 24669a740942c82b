#include "models/tokenizers/tokenizer.h"

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <vector>

#include "core/fail.h"
#include "core/text.h"
#include "files/io/byte_cursor.h"
#include "files/io/limits.h"
#include "files/stored/checks.h"
#include "models/tokenizers/read_tokenizer.h"

namespace bitlathe {
namespace {

constexpr std::string_view kTokensKey = "tokenizer.ggml.tokens";
constexpr std::string_view kNamedTemplate = "tokenizer.chat_template.";

/// llama.cpp needs a different text for every row of the embedding, and reads each up to a NUL.
TokenIds index_tokens(const std::filesystem::path& folder, std::vector<TokenEntry>& tokens) {
  TokenIds ids(tokens.size());
  for (std::uint32_t id = 0; TokenEntry& token : tokens) {
    if (token.text.empty() || token.text.find('\0') != std::string::npos) {
      token = {fmt::format("[PAD{}]", id), TokenType::Unused, kLowestScore};
    }
    if (const auto [earlier, is_new] = ids.emplace(token.text, id++); !is_new) {
      fail(ErrorCode::BadFile, "{}: the tokenizer gives {} the ids {} and {}; it can have only one",
           folder.string(), json_quoted(token.text), earlier->second, id - 1);
    }
  }
  return ids;
}

/// llama.cpp aborts on a character that is no token, unless each of its bytes is.
void require_byte_tokens(const std::filesystem::path& folder, const TokenIds& ids) {
  constexpr unsigned kLastInUtf8 = 0xF4;
  for (unsigned byte = 1; byte <= kLastInUtf8; ++byte) {
    const bool is_never_met = byte == ' ' || byte == 0xC0 || byte == 0xC1;
    const std::string name = fmt::format("<0x{:02X}>", byte);
    if (is_never_met || ids.contains(name) ||
        ids.contains(std::string(1, static_cast<char>(byte)))) {
      continue;
    }
    fail(ErrorCode::Unsupported,
         "{}: the tokenizer has byte_fallback but no byte token {}, and llama.cpp would abort on "
         "text that needs it; the tokens <0x00> to <0xFF> are needed",
         folder.string(), name);
  }
}

/// A u32 count of the trie's bytes, the trie, then replacements that each end in a NUL.
void check_character_map(const std::filesystem::path& folder, std::string_view map) {
  if (map.empty() ||
      (map.size() > 4 && number_at<std::uint32_t>(map) < map.size() - 4 && map.ends_with('\0'))) {
    return;
  }
  fail(ErrorCode::BadFile, "{}: the tokenizer's precompiled_charsmap is damaged; download it again",
       folder.string());
}

/// GGUF has no key for tokens that swallow the whitespace after them. Instead, when a model's name
/// has "phi-3" or "phi3" in it, llama.cpp makes all added tokens but three do so, and it fails to
/// load if it lacks those or "</s>". So the name is made to say what the tokenizer does.
void describe_stripping(const TokenIds& ids, Vocabulary& vocabulary, GgufMetadata& metadata) {
  constexpr std::string_view kSpared[] = {"<unk>", "<s>", "<|endoftext|>"};
  const auto is_there = [&](std::string_view text) { return ids.contains(text); };
  const auto strips_as_phi3 = [&](const TokenEntry& token) {
    const bool is_added = token.type == TokenType::Control || token.type == TokenType::UserDefined;
    return !is_added || token.text == "</s>" ||
           token.strips_right == (std::ranges::count(kSpared, token.text) == 0);
  };
  const auto stripper = std::ranges::find(vocabulary.tokens, true, &TokenEntry::strips_right);
  const bool can_strip = stripper != vocabulary.tokens.end() && is_there("</s>") &&
                         std::ranges::all_of(kSpared, is_there);
  const bool is_phi3 = can_strip && std::ranges::all_of(vocabulary.tokens, strips_as_phi3);
  if (stripper != vocabulary.tokens.end() && !is_phi3) {
    vocabulary.warn_of_token("tokens with rules about their neighbours", stripper->text,
                             "are matched by llama.cpp without them");
  }

  std::string name = metadata.text("general.name").value_or("");
  const auto find_mark = [&] {
    const std::string lower = lower_case(name);
    return std::min(lower.find("phi-3"), lower.find("phi3"));
  };
  if (is_phi3 && find_mark() == std::string::npos) name += " (Phi-3)";
  for (std::size_t at = 0; !can_strip && (at = find_mark()) != std::string::npos;) {
    name.replace(at + 3, name[at + 3] == '-' ? 1 : 0, " ");
  }
  metadata.set("general.name", name);
}

std::string_view name_in_gguf(Algorithm algorithm) {
  switch (algorithm) {
    case Algorithm::SentencePiece:
      return "llama";
    case Algorithm::Gemma4:
      return "gemma4";
    case Algorithm::WordPiece:
      return "bert";
    case Algorithm::Unigram:
      return "t5";
    case Algorithm::ByteLevel:
      break;
  }
  return "gpt2";
}

void describe_vocabulary(const Vocabulary& vocabulary, GgufMetadata& metadata) {
  std::vector<std::string_view> texts;
  std::vector<std::int32_t> types;
  std::vector<float> scores;
  for (const TokenEntry& token : vocabulary.tokens) {
    texts.emplace_back(token.text);
    types.push_back(static_cast<std::int32_t>(token.type));
    scores.push_back(token.score);
  }
  const Algorithm algorithm = vocabulary.algorithm;
  const Normalization& normalization = vocabulary.normalization;
  metadata.set("tokenizer.ggml.model", name_in_gguf(algorithm));
  metadata.set("tokenizer.ggml.pre", vocabulary.splitter.empty() ? "default" : vocabulary.splitter);
  metadata.set_array(kTokensKey, texts);
  metadata.set_array("tokenizer.ggml.token_type", types);
  if (algorithm == Algorithm::ByteLevel || algorithm == Algorithm::Gemma4) {
    texts.assign(vocabulary.merges.begin(), vocabulary.merges.end());
    metadata.set_array("tokenizer.ggml.merges", texts);
  } else if (algorithm == Algorithm::WordPiece) {
    metadata.set_flag("tokenizer.ggml.normalizer.lowercase", normalization.lowers_case);
    metadata.set_flag("tokenizer.ggml.normalizer.strip_accents", normalization.strips_accents);
  } else {
    metadata.set_array("tokenizer.ggml.scores", scores);
    metadata.set_flag("tokenizer.ggml.add_space_prefix", normalization.adds_space);
  }
  if (algorithm != Algorithm::Unigram) return;
  metadata.set_flag("tokenizer.ggml.remove_extra_whitespaces", normalization.merges_spaces);
  if (normalization.composes) metadata.set_flag("tokenizer.ggml.normalizer.nfc", true);
  if (!normalization.character_map.empty()) {
    metadata.set_bytes("tokenizer.ggml.precompiled_charsmap", normalization.character_map);
  }
}

void describe_chat_templates(TokenizerFiles& files, GgufMetadata& metadata) {
  const std::filesystem::path& folder = files.config.tokenizer_folder();
  const std::map<std::string, std::string> templates = read_chat_templates(files);
  check_limit(folder, templates.size(), limits::kChatTemplates, "chat templates");
  for (const auto& [name, text] : templates) {
    check_limit(folder, kNamedTemplate.size() + name.size(), limits::kNameBytes,
                "bytes in a chat template's name");
    check_limit(folder, text.size(), limits::kGgufStringBytes, "bytes in a chat template");
    add_chat_template(metadata, name, text);
  }
}

}  // namespace

void describe_tokenizer(const ModelConfig& config, GgufModel& model) {
  const std::filesystem::path& folder = config.tokenizer_folder();
  TokenizerFiles files(config, model.files);
  Vocabulary vocabulary(config.vocabulary_size());
  const Framing framing = read_tokenizer(files, vocabulary);
  const Algorithm algorithm = vocabulary.algorithm;
  {
    const TokenIds ids = index_tokens(folder, vocabulary.tokens);
    if (algorithm == Algorithm::SentencePiece || algorithm == Algorithm::Gemma4) {
      require_byte_tokens(folder, ids);
    }
    describe_special_tokens(files, framing, ids, vocabulary, model.metadata);
    describe_stripping(ids, vocabulary, model.metadata);
  }
  if (algorithm == Algorithm::WordPiece) {
    mark_word_starts(vocabulary.tokens);
    // An added token may now be spelled as one that goes on with a word.
    index_tokens(folder, vocabulary.tokens);
  }
  check_character_map(folder, vocabulary.normalization.character_map);
  describe_vocabulary(vocabulary, model.metadata);
  // Without this key, llama.cpp goes by the splitter's name, and often drops the space in " ,".
  model.metadata.set_flag("tokenizer.ggml.clean_spaces",
                          files.settings()["clean_up_tokenization_spaces"].flag_or(false));
  describe_chat_templates(files, model.metadata);
  model.warnings.insert(model.warnings.end(), vocabulary.warnings.begin(),
                        vocabulary.warnings.end());
}

void add_chat_template(GgufMetadata& metadata, std::string_view name, std::string_view text) {
  if (name == "default") {
    metadata.set("tokenizer.chat_template", text);
    return;
  }
  metadata.set(std::string(kNamedTemplate).append(name), text);
  std::vector<std::string_view> names;
  for (const GgufEntry& entry : metadata.entries()) {
    const std::string_view key = entry.key;
    if (key.starts_with(kNamedTemplate)) names.push_back(key.substr(kNamedTemplate.size()));
  }
  metadata.set_array("tokenizer.chat_templates", names);
}

std::optional<std::uint32_t> find_token(const GgufMetadata& metadata, std::string_view text) {
  const GgufEntry* tokens = metadata.find(kTokensKey);
  if (tokens == nullptr) return std::nullopt;
  // Each is a u64 length, then the bytes.
  std::string_view rest = tokens->bytes;
  for (std::uint32_t id = 0; !rest.empty(); ++id) {
    const auto length = number_at<std::uint64_t>(rest);
    if (rest.substr(sizeof length, length) == text) return id;
    rest.remove_prefix(sizeof length + length);
  }
  return std::nullopt;
}

}  // namespace bitlathe
