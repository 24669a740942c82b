// BERT's WordPiece: each word is cut into the longest tokens that fit, from the left.
#include <algorithm>
#include <unordered_map>

#include "core/text.h"
#include "models/tokenizers/vocabulary.h"

namespace bitlathe {
namespace {

/// Starts a token that goes on with a word.
constexpr std::string_view kContinuation = "##";

void read_bert_normalizer(const Json& step, Vocabulary& vocabulary) {
  Normalization& normalization = vocabulary.normalization;
  normalization.lowers_case = step["lowercase"].flag_or(true);
  normalization.strips_accents = step["strip_accents"].flag_or(normalization.lowers_case);
  for (const char* name : {"handle_chinese_chars", "clean_text"}) {
    if (step[name].flag_or(true)) continue;
    vocabulary.warnings.push_back(std::string("the tokenizer turns off ") + name +
                                  ", which llama.cpp cannot");
  }
}

}  // namespace

void read_word_piece(const Json& tokenizer, Vocabulary& vocabulary) {
  vocabulary.algorithm = Algorithm::WordPiece;
  const Json model = tokenizer["model"];
  if (model["continuing_subword_prefix"].text_or(kContinuation) != kContinuation) {
    refuse_tokenizer(model["continuing_subword_prefix"], "bitlathe reads WordPiece with \"##\"");
  }
  bool splits_as_bert = false;
  for (const Json& step : preparing_steps(tokenizer)) {
    const std::string_view type = step["type"].text();
    if (type == "BertNormalizer") {
      read_bert_normalizer(step, vocabulary);
    } else if (type == "Lowercase") {
      vocabulary.normalization.lowers_case = true;
    } else if (type == "StripAccents") {
      vocabulary.normalization.strips_accents = true;
    } else if (type == "BertPreTokenizer") {
      splits_as_bert = true;
    } else if (type != "NFD" && type != "NFC") {
      refuse_tokenizer(step["type"], "llama.cpp's WordPiece has no such step");
    }
  }
  if (!splits_as_bert) {
    refuse_tokenizer(tokenizer["pre_tokenizer"], "llama.cpp's WordPiece splits text as BERT does");
  }
  read_tokens(model["vocab"], vocabulary);
  const std::string_view unknown = model["unk_token"].text_or("[UNK]");
  const auto found = std::ranges::find(vocabulary.tokens, unknown, &TokenEntry::text);
  if (found != vocabulary.tokens.end()) found->type = TokenType::Unknown;
  read_added_tokens(tokenizer, vocabulary);
}

void read_word_list(std::string_view lines, Vocabulary& vocabulary) {
  vocabulary.algorithm = Algorithm::WordPiece;
  vocabulary.normalization.lowers_case = vocabulary.normalization.strips_accents = true;
  std::unordered_map<std::string_view, std::size_t> ids;
  for (std::size_t id = 0; !lines.empty(); ++id) {
    const std::string_view line = lines.substr(0, lines.find('\n'));
    lines.remove_prefix(std::min(lines.size(), line.size() + 1));
    vocabulary.put(id, {std::string(line), TokenType::Normal}, "vocab.txt");
    // Of two equal lines, the later counts.
    if (ids.contains(line)) vocabulary.tokens[ids[line]] = {};
    ids[line] = id;
  }
}

void mark_word_starts(std::vector<TokenEntry>& tokens) {
  for (TokenEntry& token : tokens) {
    if (token.type != TokenType::Normal) continue;
    if (!token.text.starts_with(kContinuation) || token.text == kContinuation) {
      token.text.insert(0, kSpaceMark);
    } else if (!token.text.substr(kContinuation.size()).starts_with(kSpaceMark)) {
      // Otherwise it would pass for the start of a word, so it keeps a spelling that nothing
      // matches.
      token.text.erase(0, kContinuation.size());
    }
  }
}

}  // namespace bitlathe
