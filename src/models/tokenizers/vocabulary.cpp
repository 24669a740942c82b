#include "models/tokenizers/vocabulary.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "core/fail.h"
#include "core/text.h"
#include "models/model_config.h"

namespace bitlathe {
namespace {

/// Some tokenizers leave their chat markers unflagged. DeepSeek's have full-width bars.
bool looks_like_marker(std::string_view text) {
  return (text.starts_with("<|") && text.ends_with("|>")) ||
         (text.starts_with("<\uFF5C") && text.ends_with("\uFF5C>"));
}

}  // namespace

void Vocabulary::put(std::size_t id, TokenEntry token, const std::filesystem::path& source) {
  if (id >= tokens.size()) {
    fail(ErrorCode::BadFile, "{} has more than the model's {} tokens, so it is not its tokenizer",
         source.string(), tokens.size());
  }
  tokens[id] = std::move(token);
}

void Vocabulary::add(std::size_t id, std::string_view text, const Json& flags) {
  const auto is = [&](std::string_view flag) { return flags[flag].flag_or(false); };
  if (id >= tokens.size()) {
    warn_of_token("tokens that the model has no embedding for", text, "are left out");
    return;
  }
  // An encoder's mask is no part of the texts that it embeds.
  const bool is_encoder_mask = text == "<mask>" && is("special");
  if ((is("lstrip") && !is_encoder_mask) || is("single_word")) {
    warn_of_token("tokens with rules about their neighbours", text,
                  "are matched by llama.cpp without them");
  }
  TokenEntry& entry = tokens[id];
  entry.strips_right = is("rstrip");
  if (entry.type == TokenType::Unknown || entry.type == TokenType::Control) return;

  const bool control = is("special") || looks_like_marker(text);
  std::string spelling(text);
  const bool marks_spaces = algorithm != Algorithm::ByteLevel && algorithm != Algorithm::WordPiece;
  if (marks_spaces && !control && contains(text, kSpaceMark)) {
    // llama.cpp looks for added tokens before it marks spaces. So does transformers for those
    // that are not `normalized`, such as Gemma's runs of marks, which are thus left to the merges.
    if (flags["normalized"].flag_or(true)) {
      spelling = replaced(text, kSpaceMark, " ");
    } else if (!entry.text.empty()) {
      return;
    }
  }
  entry.type = control ? TokenType::Control : TokenType::UserDefined;
  entry.text = std::move(spelling);
}

void Vocabulary::warn_of_token(std::string_view kind, std::string_view token,
                               std::string_view fate) {
  const auto said = [&](const std::string& warning) { return warning.starts_with(kind); };
  if (std::ranges::none_of(warnings, said)) {
    warnings.push_back(fmt::format("{}, such as {}, {}", kind, json_quoted(token), fate));
  }
}

std::vector<Json> steps_of(const Json& stage, std::string_view list) {
  if (!stage) return {};
  if (stage["type"].text() != "Sequence") return {stage};
  std::vector<Json> steps;
  for (const Json& item : stage[list].items()) {
    for (Json& step : steps_of(item, list)) steps.push_back(std::move(step));
  }
  return steps;
}

std::vector<Json> preparing_steps(const Json& tokenizer) {
  std::vector<Json> steps = steps_of(tokenizer["normalizer"], "normalizers");
  for (Json& step : steps_of(tokenizer["pre_tokenizer"], "pretokenizers")) {
    steps.push_back(std::move(step));
  }
  return steps;
}

bool prepends_space(const Json& metaspace) {
  return metaspace["add_prefix_space"].flag_or(true) &&
         metaspace["prepend_scheme"].text_or("always") != "never";
}

void read_tokens(const Json& vocab, Vocabulary& vocabulary) {
  std::vector<TokenEntry>& tokens = vocabulary.tokens;
  const std::vector<Json::Member> members = vocab.members();
  if (members.empty()) vocab.refuse(ErrorCode::BadFile, "it must give each token's id");
  for (const auto& [text, id] : members) {
    if (id.count() >= tokens.size()) {
      id.refuse(ErrorCode::BadFile, fmt::format("the model has only {} tokens (vocab_size), so "
                                                "this is not its tokenizer",
                                                tokens.size()));
    }
    TokenEntry& token = tokens[id.count()];
    if (!token.text.empty()) id.refuse(ErrorCode::BadFile, "another token has that id too");
    token = {std::string(text), TokenType::Normal};
  }
}

void read_added_tokens(const Json& tokenizer, Vocabulary& vocabulary) {
  for (const Json& token : tokenizer["added_tokens"].items()) {
    vocabulary.add(token["id"].count(), token["content"].text(), token);
  }
}

std::string decode_base64(const Json& text) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string_view digits = text.text();
  while (digits.ends_with('=')) digits.remove_suffix(1);
  std::string bytes;
  std::size_t pending = 0;
  unsigned bits = 0;
  for (const char digit : digits) {
    const std::size_t value = kDigits.find(digit);
    if (value == std::string_view::npos) text.refuse(ErrorCode::BadFile, "base64 is needed");
    pending = pending << 6 | value;
    bits += 6;
    if (bits < 8) continue;
    bits -= 8;
    bytes.push_back(static_cast<char>(pending >> bits));
  }
  return bytes;
}

void refuse_tokenizer(const Json& part, std::string_view fault) {
  part.refuse(ErrorCode::Unsupported, fmt::format("{}; to try llama.cpp's longer list of "
                                                  "tokenizers, {}",
                                                  fault, kConverterRoute));
}

}  // namespace bitlathe
