// Byte-pair encoding as the tokenizers library stores it: a vocabulary, and merges by priority.
#include <algorithm>
#include <unordered_map>
#include <utility>

#include "core/fail.h"
#include "core/text.h"
#include "files/io/limits.h"
#include "files/stored/checks.h"
#include "models/tokenizers/splitters.h"
#include "models/tokenizers/vocabulary.h"

namespace bitlathe {
namespace {

/// Whether a space is put before the text. Refuses all that SentencePiece would not do.
bool check_sentencepiece_steps(const Json& tokenizer) {
  bool adds_space = false;
  bool marks_spaces = false;
  for (const Json& step : preparing_steps(tokenizer)) {
    const std::string_view type = step["type"].text();
    const bool is_about_spaces = step["pattern"]["String"].text_or("") == " ";
    if (type == "Prepend" && step["prepend"].text() == kSpaceMark) {
      adds_space = true;
    } else if (type == "Replace" && is_about_spaces && step["content"].text() == kSpaceMark) {
      marks_spaces = true;
    } else if (type == "Metaspace" && step["replacement"].text() == kSpaceMark) {
      marks_spaces = true;
      adds_space |= prepends_space(step);
    } else if (type == "Split" && is_about_spaces && marks_spaces &&
               !step["invert"].flag_or(false)) {
      // Gemma splits at spaces when none is left.
    } else {
      refuse_tokenizer(step["type"], "byte-level and SentencePiece BPE have no such step");
    }
  }
  if (!marks_spaces || !tokenizer["model"]["byte_fallback"].flag_or(false)) {
    refuse_tokenizer(tokenizer["model"],
                     "it is neither byte-level BPE nor SentencePiece BPE with byte_fallback");
  }
  return adds_space;
}

/// Gemma 4's files have a tokenizer of their own in llama.cpp, which cuts a text at line ends.
bool is_gemma4(const Vocabulary& vocabulary) {
  const auto ends_turn = [](const TokenEntry& token) { return token.text == "<turn|>"; };
  const auto crosses_line_end = [](const TokenEntry& token) {
    return contains(token.text, "\n") && token.text.find_first_not_of('\n') != std::string::npos;
  };
  return !vocabulary.normalization.adds_space &&
         std::ranges::any_of(vocabulary.tokens, ends_turn) &&
         std::ranges::none_of(vocabulary.tokens, crosses_line_end);
}

/// A merge is written either as "left right" or as a list of the two.
std::pair<std::string_view, std::string_view> halves_of(const Json& merge) {
  if (merge.is_text()) {
    const std::size_t space = merge.text().find(' ', 1);
    if (space != std::string_view::npos) {
      return {merge.text().substr(0, space), merge.text().substr(space + 1)};
    }
  } else if (const std::vector<Json> halves = merge.items(); halves.size() == 2) {
    return {halves[0].text(), halves[1].text()};
  }
  merge.refuse(ErrorCode::BadFile, "a merge must be two tokens");
}

/// Finds the token that a merge makes. The tokens' texts must not change meanwhile.
class MergeResults {
 public:
  explicit MergeResults(std::vector<TokenEntry>& tokens) : by_text_(tokens.size()) {
    for (TokenEntry& token : tokens) by_text_.emplace(token.text, &token);
  }

  /// Null if there is none.
  TokenEntry* find(std::string_view left, std::string_view right) {
    const auto found = by_text_.find(joined_.assign(left).append(right));
    return found == by_text_.end() ? nullptr : found->second;
  }

 private:
  std::unordered_map<std::string_view, TokenEntry*> by_text_;
  std::string joined_;
};

/// For SentencePiece, llama.cpp has no list of merges and ranks them by the scores of their
/// results.
void read_merges(const Json& list, Vocabulary& vocabulary) {
  const std::vector<Json> merges = list.items();
  if (merges.empty()) list.refuse(ErrorCode::BadFile, "BPE needs merges");
  for (TokenEntry& token : vocabulary.tokens) token.score = kLowestScore;
  MergeResults results(vocabulary.tokens);
  float score = 0;
  for (const Json& merge : merges) {
    const auto [left, right] = halves_of(merge);
    TokenEntry* made = results.find(left, right);
    if (made == nullptr) merge.refuse(ErrorCode::BadFile, "what this merge makes is not a token");
    made->score = std::max(made->score, --score);
    // No space is left in a text by the time that it is merged.
    if (contains(made->text, " ")) continue;
    vocabulary.merges.push_back(std::string(left).append(" ").append(right));
  }
}

void mark_bytes_and_unknown(std::vector<TokenEntry>& tokens, std::string_view unknown) {
  for (TokenEntry& token : tokens) {
    const std::string& text = token.text;
    if (text.size() == 6 && text.starts_with("<0x") && text.ends_with('>'))
      token.type = TokenType::Byte;
    if (text == unknown) token.type = TokenType::Unknown;
  }
}

}  // namespace

void read_bpe(const Json& tokenizer, Vocabulary& vocabulary) {
  const Json model = tokenizer["model"];
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model[affix].text_or("").empty()) {
      refuse_tokenizer(model[affix], "llama.cpp's BPE has no marks within words");
    }
  }
  read_tokens(model["vocab"], vocabulary);
  read_merges(model["merges"], vocabulary);

  std::string steps;
  for (const Json& step : steps_of(tokenizer["pre_tokenizer"], "pretokenizers")) {
    steps += describe_step(step);
  }
  const bool is_byte_level = contains(steps, kBytesStep);
  if (is_byte_level) {
    for (const Json& step : steps_of(tokenizer["normalizer"], "normalizers")) {
      // Nearly all text is NFC already.
      if (step["type"].text() != "NFC") {
        refuse_tokenizer(step["type"], "llama.cpp does not normalize text for this tokenizer");
      }
    }
  } else {
    vocabulary.algorithm = Algorithm::SentencePiece;
    vocabulary.normalization.adds_space = check_sentencepiece_steps(tokenizer);
    mark_bytes_and_unknown(vocabulary.tokens, model["unk_token"].text_or("<unk>"));
  }
  read_added_tokens(tokenizer, vocabulary);
  if (is_byte_level) {
    vocabulary.splitter = find_splitter(steps, model["ignore_merges"].flag_or(false), vocabulary,
                                        tokenizer["pre_tokenizer"]);
  } else if (is_gemma4(vocabulary)) {
    vocabulary.algorithm = Algorithm::Gemma4;
  }
}

void read_vocab_and_merges(const Json& vocab, std::string_view merges, Vocabulary& vocabulary) {
  read_tokens(vocab, vocabulary);
  MergeResults results(vocabulary.tokens);
  while (!merges.empty()) {
    const std::string_view line = merges.substr(0, merges.find('\n'));
    merges.remove_prefix(std::min(merges.size(), line.size() + 1));
    if (line.empty() || line.starts_with("#version")) continue;
    const std::size_t space = line.find(' ');
    if (space == std::string_view::npos ||
        results.find(line.substr(0, space), line.substr(space + 1)) == nullptr) {
      fail(ErrorCode::BadFile,
           "merges.txt: {} is not two halves of a token in vocab.json; the two files must be one "
           "tokenizer's",
           json_quoted(line.substr(0, 100)));
    }
    vocabulary.merges.emplace_back(line);
    check_limit("merges.txt", vocabulary.merges.size(), limits::kVocabulary, "merges");
  }
  if (vocabulary.merges.empty()) fail(ErrorCode::BadFile, "merges.txt is empty; download it again");
}

}  // namespace bitlathe
