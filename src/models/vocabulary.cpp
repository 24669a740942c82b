#include "models/vocabulary.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <unordered_map>
#include <utility>

#include "core/fail.h"
#include "core/text.h"
#include "files/io/limits.h"
#include "files/stored/checks.h"
#include "models/model_config.h"

namespace bitlathe {
namespace {

/// How SentencePiece writes a space.
constexpr std::string_view kSpaceMark = "\u2581";

struct Splitter {
  std::string_view name;
  /// As describe_step gives them, one after another.
  std::string_view steps;
  /// A word that is a token is taken whole, without merging.
  bool ignores_merges;
};

constexpr std::string_view kLlama3Steps =
    R"(Split (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3})"
    R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+; Bytes; )";

constexpr auto kSplitters = std::to_array<Splitter>({
    {"gpt-2", "Words; Bytes; ", false},
    {"smollm", "Digits; Words; Bytes; ", false},
    {"llama-bpe", kLlama3Steps, true},
    {"smaug-bpe", kLlama3Steps, false},
    {"qwen2",
     R"(Split (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})"
     R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+; Bytes; )",
     false},
    {"tekken",
     R"(Split [^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
     R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N})"
     R"(| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+; Bytes; )",
     true},
});

[[noreturn]] void refuse_tokenizer(const Json& part, std::string_view fault) {
  part.refuse(ErrorCode::Unsupported, fmt::format("{}; to try llama.cpp's longer list of "
                                                  "tokenizers, {}",
                                                  fault, kConverterRoute));
}

/// The steps of a stage, with any Sequence opened.
std::vector<Json> steps_of(const Json& stage, std::string_view list) {
  if (!stage) return {};
  if (stage["type"].text() != "Sequence") return {stage};
  std::vector<Json> steps;
  for (const Json& item : stage[list].items()) {
    for (Json& step : steps_of(item, list)) steps.push_back(std::move(step));
  }
  return steps;
}

std::string describe_step(const Json& step) {
  const std::string_view type = step["type"].text();
  if (type == "ByteLevel") {
    if (step["add_prefix_space"].flag_or(false)) {
      step["add_prefix_space"].refuse(ErrorCode::Unsupported,
                                      "llama.cpp cannot add a space for a byte-level tokenizer");
    }
    return step["use_regex"].flag_or(true) ? "Words; Bytes; " : "Bytes; ";
  }
  if (type == "Digits" && step["individual_digits"].flag_or(false)) return "Digits; ";
  // The known patterns match all of any text, so keeping only the matches is the same.
  const std::string_view keeps_matches = step["invert"].flag_or(false) ? "Removed" : "Isolated";
  if (type == "Split" && step["behavior"].text() == keeps_matches) {
    return fmt::format("Split {}; ", step["pattern"]["Regex"].text_or(""));
  }
  return "Other; ";
}

std::string_view find_splitter(const Json& tokenizer, const std::string& steps) {
  for (const Json& step : steps_of(tokenizer["normalizer"], "normalizers")) {
    // Nearly all text is NFC already.
    if (step["type"].text() != "NFC") {
      refuse_tokenizer(step["type"], "llama.cpp does not normalize text for this tokenizer");
    }
  }
  const bool ignores_merges = tokenizer["model"]["ignore_merges"].flag_or(false);
  for (const Splitter& splitter : kSplitters) {
    if (splitter.steps == steps && splitter.ignores_merges == ignores_merges) return splitter.name;
  }
  refuse_tokenizer(tokenizer["pre_tokenizer"],
                   "it does not split text as GPT-2, SmolLM, Llama 3, Qwen2 or Tekken does");
}

/// Whether a space is put before the text. Refuses all that SentencePiece would not do.
bool check_sentencepiece_steps(const Json& tokenizer) {
  bool adds_space = false;
  bool marks_spaces = false;
  std::vector<Json> steps = steps_of(tokenizer["normalizer"], "normalizers");
  for (const Json& step : steps_of(tokenizer["pre_tokenizer"], "pretokenizers")) {
    steps.push_back(step);
  }
  for (const Json& step : steps) {
    const std::string_view type = step["type"].text();
    if (type == "Prepend" && step["prepend"].text() == kSpaceMark) {
      adds_space = true;
    } else if (type == "Replace" && step["pattern"]["String"].text_or("") == " " &&
               step["content"].text() == kSpaceMark) {
      marks_spaces = true;
    } else if (type == "Metaspace" && step["replacement"].text() == kSpaceMark) {
      marks_spaces = true;
      adds_space |= step["add_prefix_space"].flag_or(true) &&
                    step["prepend_scheme"].text_or("always") != "never";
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

void read_tokens(const Json& vocab, Vocabulary& vocabulary) {
  std::vector<Token>& tokens = vocabulary.tokens;
  const std::vector<Json::Member> members = vocab.members();
  if (members.empty()) vocab.refuse(ErrorCode::BadFile, "it must give each token's id");
  for (const auto& [text, id] : members) {
    if (id.count() >= tokens.size()) {
      id.refuse(ErrorCode::BadFile, fmt::format("the model has only {} tokens (vocab_size), so "
                                                "this is not its tokenizer",
                                                tokens.size()));
    }
    Token& token = tokens[id.count()];
    if (!token.text.empty()) id.refuse(ErrorCode::BadFile, "another token has that id too");
    token = {std::string(text), TokenType::Normal};
  }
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
  explicit MergeResults(std::vector<Token>& tokens) : by_text_(tokens.size()) {
    for (Token& token : tokens) by_text_.emplace(token.text, &token);
  }

  /// Null if there is none.
  Token* find(std::string_view left, std::string_view right) {
    const auto found = by_text_.find(joined_.assign(left).append(right));
    return found == by_text_.end() ? nullptr : found->second;
  }

 private:
  std::unordered_map<std::string_view, Token*> by_text_;
  std::string joined_;
};

/// For SentencePiece, llama.cpp has no list of merges and ranks them by the scores of their
/// results.
void read_merges(const Json& list, Vocabulary& vocabulary) {
  const std::vector<Json> merges = list.items();
  if (merges.empty()) list.refuse(ErrorCode::BadFile, "BPE needs merges");
  for (Token& token : vocabulary.tokens) token.score = kLowestScore;
  MergeResults results(vocabulary.tokens);
  float score = 0;
  for (const Json& merge : merges) {
    const auto [left, right] = halves_of(merge);
    Token* made = results.find(left, right);
    if (made == nullptr) merge.refuse(ErrorCode::BadFile, "what this merge makes is not a token");
    made->score = std::max(made->score, --score);
    if (vocabulary.splitter.empty()) continue;
    // U+0120 is the byte-level form of a space.
    vocabulary.merges.push_back(replaced(left, " ", "\u0120") + ' ' +
                                replaced(right, " ", "\u0120"));
  }
}

void mark_bytes_and_unknown(std::vector<Token>& tokens, std::string_view unknown) {
  for (Token& token : tokens) {
    const std::string& text = token.text;
    if (text.size() == 6 && text.starts_with("<0x") && text.ends_with('>'))
      token.type = TokenType::Byte;
    if (text == unknown) token.type = TokenType::Unknown;
  }
}

}  // namespace

void Vocabulary::add(std::size_t id, std::string_view text, const Json& flags) {
  const auto is = [&](std::string_view flag) { return flags[flag].flag_or(false); };
  const auto warn_once = [&](std::string_view start, std::string_view rest) {
    const auto said = [&](const std::string& warning) { return warning.starts_with(start); };
    if (std::ranges::none_of(warnings, said)) {
      warnings.push_back(fmt::format("{}, such as {}, {}", start, json_quoted(text), rest));
    }
  };
  if (id >= tokens.size()) {
    warn_once("tokens that the model has no embedding for", "are left out");
    return;
  }
  if (is("lstrip") || is("rstrip") || is("single_word")) {
    warn_once("tokens with rules about their neighbours", "are matched by llama.cpp without them");
  }
  Token& entry = tokens[id];
  if (entry.type == TokenType::Unknown || entry.type == TokenType::Control) return;
  // Some tokenizers leave their chat markers unflagged.
  const bool control = is("special") || (text.starts_with("<|") && text.ends_with("|>"));
  entry.type = control ? TokenType::Control : TokenType::UserDefined;
  entry.text = splitter.empty() && !control ? replaced(text, kSpaceMark, " ") : text;
}

void read_tokenizer_json(const Json& tokenizer, Vocabulary& vocabulary) {
  const Json model = tokenizer["model"];
  // The oldest files do not name the type.
  if (model["type"].text_or("BPE") != "BPE") refuse_tokenizer(model["type"], "bitlathe reads BPE");
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model[affix].text_or("").empty()) {
      refuse_tokenizer(model[affix], "llama.cpp's BPE has no marks within words");
    }
  }
  read_tokens(model["vocab"], vocabulary);

  std::string steps;
  for (const Json& step : steps_of(tokenizer["pre_tokenizer"], "pretokenizers")) {
    steps += describe_step(step);
  }
  if (contains(steps, "Bytes; ")) {
    vocabulary.splitter = find_splitter(tokenizer, steps);
  } else {
    vocabulary.adds_space = check_sentencepiece_steps(tokenizer);
    mark_bytes_and_unknown(vocabulary.tokens, model["unk_token"].text_or("<unk>"));
  }
  read_merges(model["merges"], vocabulary);
  for (const Json& token : tokenizer["added_tokens"].items()) {
    vocabulary.add(token["id"].count(), token["content"].text(), token);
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
