#include "models/tokenizers/splitters.h"

#include <fmt/format.h>

#include <algorithm>
#include <initializer_list>
#include <unordered_map>
#include <vector>

#include "core/text.h"
#include "files/io/limits.h"

namespace bitlathe {
namespace {

struct Splitter {
  std::string_view name;
  /// As describe_step gives them, one after another.
  std::string steps;
  bool ignores_merges = false;
  /// Unknown to older releases of llama.cpp, and so chosen last.
  bool is_recent = false;
};

/// Splits by each expression in turn.
std::string splits(std::initializer_list<std::string> expressions) {
  std::string steps;
  for (const std::string& expression : expressions) steps += describe_split(expression);
  return steps.append(kBytesStep);
}

/// Stands for DeepSeek LLM's list of every letter that has a case.
constexpr std::string_view kCasedLetters = "cased letters";
constexpr std::string_view kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

std::vector<Splitter> list_splitters() {
  const std::string gpt2(kGpt2Words);
  const std::string digit = R"(\p{N})";
  const std::string three_digits = R"(\p{N}{1,3})";
  const std::string contraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
  const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
  const std::string word = contraction + "|" + lead + R"(\p{L}+|)";
  const std::string signs = R"(| ?[^\s\p{L}\p{N}]+[\r\n]*)";
  const std::string spaces = R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
  const std::string llama3 = word + three_digits + signs + spaces;
  const std::string qwen2 = word + digit + signs + spaces;

  // These also split where lower case turns to upper.
  const auto cased_word = [&](const std::string& ending) {
    return fmt::format("{0}{1}*{2}+{3}|{0}{1}+{2}*{3}|", lead, R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])",
                       R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])", ending);
  };
  const std::string path_signs = R"(| ?[^\s\p{L}\p{N}]+[\r\n/]*)";
  const std::string o200k = cased_word(contraction + "?") + three_digits + path_signs + spaces;

  const std::string deepseek_scripts = "[\u4E00-\u9FA5\u0800-\u4E00\uAC00-\uD7FF]+";
  const std::string han_and_kana = "[\u4E00-\u9FA5\u3040-\u309F\u30A0-\u30FF]+";
  const std::string deepseek_word = R"([!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+)"
                                    R"(|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+)";
  const std::string bloom = " ?[^(\\s|[.,!?\u2026\u3002\uFF0C\u3001\u0964\u06D4\u060C])]+";

  return {
      {"gpt-2", splits({gpt2})},
      {"smollm", splits({digit, gpt2})},
      {"llama-bpe", splits({llama3}), true},
      {"smaug-bpe", splits({llama3})},
      {"qwen2", splits({qwen2})},
      {"qwen35", splits({contraction + "|" + lead + R"([\p{L}\p{M}]+|\p{N})" +
                         R"(| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*)" + spaces})},
      {"tekken", splits({cased_word("") + digit + path_signs + spaces}), true},
      {"gpt-4o", splits({o200k})},
      {"inkling2", splits({o200k}), true, true},
      {"deepseek-v3", splits({three_digits, han_and_kana, deepseek_word + R"([\r\n]*)" + spaces})},
      {"deepseek-coder",
       splits({R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)", deepseek_scripts, digit})},
      {"deepseek-llm", splits({R"([\r\n])", std::string(kCasedLetters),
                               "\\s?[!-/:-~\uFF01-\uFF0F\uFF1A-\uFF5E\u2018-\u201F\u3000-\u3002]+",
                               R"(\s+$)", deepseek_scripts, digit})},
      {"bloom", splits({bloom})},
      {"viking", splits({bloom, digit})},
      {"bailingmoe", splits({R"('(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N})"
                             R"(| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+)"})},
      {"seed-coder", splits({word + digit + R"(| ?[^\s\p{L}\p{N}\r\n]+)" + spaces})},
      {"minicpm5", splits({three_digits, word + R"(\p{N}+)" + signs + spaces}), true},
      {"ufakzeka", splits({lead + R"(\p{L}+|\p{N})" + signs + spaces})},
      {"tekken-num3",
       splits({cased_word("") + R"(\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2})" + path_signs +
               spaces}),
       true},
  };
}

using MergeRanks = std::unordered_map<std::string_view, std::size_t>;

bool merges_into_one(std::string_view word, const MergeRanks& ranks) {
  // The search below is quadratic.
  if (word.size() > limits::kTokenBytes) return false;
  // Where each part starts, then the end. At first the parts are UTF-8 characters.
  std::vector<std::size_t> cuts;
  for (std::size_t at = 0; at <= word.size(); ++at) {
    if (at == word.size() || (word[at] & 0xC0) != 0x80) cuts.push_back(at);
  }
  std::string pair;
  while (cuts.size() > 2) {
    std::size_t best_cut = 0;
    std::size_t best_rank = SIZE_MAX;
    for (std::size_t i = 1; i + 1 < cuts.size(); ++i) {
      pair.assign(word.substr(cuts[i - 1], cuts[i + 1] - cuts[i - 1]));
      pair.insert(cuts[i] - cuts[i - 1], 1, ' ');
      const auto found = ranks.find(pair);
      if (found == ranks.end() || found->second >= best_rank) continue;
      best_cut = i;
      best_rank = found->second;
    }
    if (best_cut == 0) return false;
    cuts.erase(cuts.begin() + static_cast<std::ptrdiff_t>(best_cut));
  }
  return true;
}

/// If so, it makes no difference whether a word that is a token is taken whole.
bool merges_reach_every_token(const Vocabulary& vocabulary) {
  MergeRanks ranks(vocabulary.merges.size());
  for (const std::string& merge : vocabulary.merges) ranks.emplace(merge, ranks.size());
  return std::ranges::all_of(vocabulary.tokens, [&](const TokenEntry& token) {
    return token.type != TokenType::Normal || merges_into_one(token.text, ranks);
  });
}

}  // namespace

std::string describe_split(std::string_view expression) {
  if (expression.starts_with("\\s?[A-Za-z\u00B5\u00C0-\u00D6\u00D8-\u00F6\u00F8-\u01BA") &&
      expression.ends_with("\U0001E900-\U0001E943]+")) {
    expression = kCasedLetters;
  }
  std::string plain = replaced(replaced(expression, "\r", "\\r"), "\n", "\\n");
  plain = replaced(plain, R"(\p{N}{1})", R"(\p{N})");
  plain = replaced(plain, "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])",
                   "(?i:'s|'t|'re|'ve|'m|'ll|'d)");
  return fmt::format("Split {}; ", plain);
}

std::string describe_step(const Json& step) {
  const std::string_view type = step["type"].text();
  if (type == "ByteLevel") {
    if (step["add_prefix_space"].flag_or(false)) {
      step["add_prefix_space"].refuse(ErrorCode::Unsupported,
                                      "llama.cpp cannot add a space for a byte-level tokenizer");
    }
    return step["use_regex"].flag_or(true) ? splits({std::string(kGpt2Words)}) : splits({});
  }
  if (type == "Digits") {
    return describe_split(step["individual_digits"].flag_or(false) ? R"(\p{N})" : R"(\p{N}+)");
  }
  if (type != "Split") return "Other; ";
  const std::string_view expression = step["pattern"]["Regex"].text_or("");
  const std::string_view behavior = step["behavior"].text();
  // The known expressions that end so match all of any text, so keeping only matches loses nothing.
  const bool keeps_all =
      behavior == "Removed" && step["invert"].flag_or(false) && expression.ends_with(R"(|\s+)");
  return behavior == "Isolated" || keeps_all ? describe_split(expression) : "Other; ";
}

std::string_view find_splitter(std::string_view steps, bool ignores_merges,
                               const Vocabulary& vocabulary, const Json& source) {
  const Splitter* exact = nullptr;
  const Splitter* other = nullptr;
  const std::vector<Splitter> splitters = list_splitters();
  for (const Splitter& splitter : splitters) {
    if (splitter.steps != steps) continue;
    (splitter.ignores_merges == ignores_merges ? exact : other) = &splitter;
  }
  if (exact != nullptr && !exact->is_recent) return exact->name;
  if (other != nullptr && merges_reach_every_token(vocabulary)) return other->name;
  if (exact != nullptr) return exact->name;
  if (other == nullptr) {
    refuse_tokenizer(source, "it does not split text as any of the tokenizers that bitlathe knows");
  }
  refuse_tokenizer(source,
                   fmt::format("llama.cpp splits so only with ignore_merges {}, which would "
                               "give other tokens",
                               other->ignores_merges));
}

}  // namespace bitlathe
