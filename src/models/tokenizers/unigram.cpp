// SentencePiece's Unigram model, as the tokenizers library stores it: each token has a
// probability, and a text is cut in the likeliest way.
#include <algorithm>
#include <cstring>
#include <span>

#include "models/tokenizers/vocabulary.h"

namespace bitlathe {
namespace {

/// A character map that turns ASCII whitespace into spaces, which alone llama.cpp splits at.
///
/// A map is a u32 count of bytes, a double-array trie of u32 units, and the replacements. A unit's
/// children lie at its index ^ (unit >> 10) ^ byte. A child has its byte in bits 0 to 7, and bit 8
/// if a key ends there; its own child 0 then has bit 31 and the replacement's offset.
std::string whitespace_map() {
  constexpr std::uint32_t kChildren = 256;
  constexpr std::uint32_t kValue = 512;
  std::vector<std::uint32_t> words(1 + kValue + 256);
  const std::span<std::uint32_t> units = std::span(words).subspan(1);
  words[0] = static_cast<std::uint32_t>(units.size_bytes());
  units[0] = kChildren << 10;
  for (std::uint32_t byte = '\t'; byte <= '\r'; ++byte) {
    units[kChildren ^ byte] = (kChildren ^ byte ^ kValue) << 10 | 1U << 8 | byte;
  }
  units[kValue] = 1U << 31;
  std::string map(words.size() * sizeof words[0], '\0');
  std::memcpy(map.data(), words.data(), map.size());
  return map.append(" ").append(1, '\0');
}

bool replaces_runs_of_spaces(const Json& step) {
  const std::string_view content = step["content"].text();
  return step["pattern"]["Regex"].text_or("") == " {2,}" &&
         (content == " " || content == kSpaceMark);
}

void read_unigram_steps(const Json& tokenizer, Vocabulary& vocabulary) {
  Normalization& normalization = vocabulary.normalization;
  bool marks_spaces = false;
  bool splits_at_whitespace = false;
  for (const Json& step : preparing_steps(tokenizer)) {
    const std::string_view type = step["type"].text();
    if (type == "Precompiled") {
      const Json map = step["precompiled_charsmap"];
      if (map) normalization.character_map = decode_base64(map);
    } else if (type == "Metaspace" && step["replacement"].text() == kSpaceMark) {
      marks_spaces = true;
      normalization.adds_space = prepends_space(step);
    } else if (type == "Strip" || (type == "Replace" && replaces_runs_of_spaces(step))) {
      normalization.merges_spaces = true;
    } else if (type == "WhitespaceSplit") {
      normalization.merges_spaces = splits_at_whitespace = true;
    } else if (type == "Nmt") {
      splits_at_whitespace = true;
    } else if (type == "NFC" || type == "NFKC") {
      normalization.composes = true;
      if (type == "NFC") continue;
      vocabulary.warnings.emplace_back("llama.cpp applies NFC where the tokenizer has NFKC");
    } else {
      refuse_tokenizer(step["type"], "llama.cpp's Unigram has no such step");
    }
  }
  if (!marks_spaces) {
    refuse_tokenizer(tokenizer["pre_tokenizer"], "llama.cpp's Unigram needs a Metaspace step");
  }
  if (splits_at_whitespace && normalization.character_map.empty()) {
    normalization.character_map = whitespace_map();
  }
}

}  // namespace

void read_unigram(const Json& tokenizer, Vocabulary& vocabulary) {
  vocabulary.algorithm = Algorithm::Unigram;
  const Json model = tokenizer["model"];
  if (!model["vocab"].is_array()) {
    model["vocab"].refuse(ErrorCode::BadFile, "Unigram needs a list of tokens and scores");
  }
  read_unigram_steps(tokenizer, vocabulary);
  const std::vector<Json> entries = model["vocab"].items();
  for (std::size_t id = 0; const Json& entry : entries) {
    const std::vector<Json> pair = entry.items();
    if (pair.size() != 2) entry.refuse(ErrorCode::BadFile, "a token and its score are needed");
    const double score = std::clamp<double>(pair[1].number(), kLowestScore, -kLowestScore);
    vocabulary.put(id++,
                   {std::string(pair[0].text()), TokenType::Normal, static_cast<float>(score)},
                   "tokenizer.json");
  }
  if (model["unk_id"]) {
    vocabulary.tokens[model["unk_id"].count(0, vocabulary.tokens.size() - 1)].type =
        TokenType::Unknown;
  }
  if (model["byte_fallback"].flag_or(false)) {
    vocabulary.warnings.emplace_back(
        "llama.cpp's Unigram has no byte_fallback, so rare characters become the unknown token");
  }
  read_added_tokens(tokenizer, vocabulary);
}

}  // namespace bitlathe
