#include "runtimes/llama_module/vocabulary.h"

#include <algorithm>
#include <cstdlib>

#include "core/text.h"
#include "runtimes/llama_module/jinja_template.h"

namespace bitlathe {
namespace {

// llama.cpp splits text into words with std::regex, which takes stack for each character of a
// match. So it is never shown more characters than this without the end of a word among them.
constexpr std::size_t kLongestWord = 4096;
constexpr std::string_view kWordEnds = " \t\n";
// A match may go on through white space after these: Unicode's spaces, and the slash.
constexpr std::string_view kWordFillers =
    " \t\n\v\f\r/\x1c\x1d\x1e\x1f\u0085\u00a0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007"
    "\u2008\u2009\u200a\u2028\u2029\u202f\u205f\u3000";

/// How many bytes of `text` come before a word grows too long.
std::size_t safe_length(std::string_view text) {
  std::size_t characters = 0;
  std::size_t previous = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if ((text[at] & 0xC0) == 0x80) continue;
    if (contains(kWordEnds, text.substr(at, 1)) &&
        !contains(kWordFillers, text.substr(previous, at - previous))) {
      characters = 0;
    }
    if (++characters > kLongestWord) return at;
    previous = at;
  }
  return text.size();
}

class LoadedVocabulary final : public LlamaVocabulary {
 public:
  explicit LoadedVocabulary(const llama_model* model)
      : model_(model), vocabulary_(llama_model_get_vocab(model)) {}

  [[nodiscard]] std::size_t size() const override { return llama_vocab_n_tokens(vocabulary_); }
  [[nodiscard]] std::optional<Token> leading_token() const override {
    return llama_vocab_get_add_bos(vocabulary_) ? start_token() : std::nullopt;
  }
  [[nodiscard]] std::optional<Token> start_token() const override {
    return if_any(llama_vocab_bos(vocabulary_));
  }
  [[nodiscard]] std::optional<Token> end_token() const override {
    return if_any(llama_vocab_eos(vocabulary_));
  }
  [[nodiscard]] bool ends_turn(Token token) const override {
    return llama_vocab_is_eog(vocabulary_, token);
  }

  [[nodiscard]] std::vector<Token> tokenize(std::string_view text) const override {
    std::vector<Token> tokens = tokenize_in_pieces(text, Special::Parsed);
    // Corpora such as WikiText have "<unk>" as a word, which llama-perplexity spells out.
    const bool has_only_unknown =
        has_any(tokens, LLAMA_TOKEN_ATTR_UNKNOWN) && !has_any(tokens, LLAMA_TOKEN_ATTR_CONTROL);
    return has_only_unknown ? tokenize_in_pieces(text, Special::SpelledOut) : tokens;
  }

  [[nodiscard]] std::unique_ptr<ChatTemplate> chat_template() const override {
    const char* usual = llama_model_chat_template(model_, nullptr);
    if (usual == nullptr || *usual == '\0') return nullptr;
    const char* for_tools = llama_model_chat_template(model_, "tool_use");
    return make_jinja_template({.usual = usual,
                                .for_tools = for_tools != nullptr ? for_tools : "",
                                .bos_token = spelling(start_token()),
                                .eos_token = spelling(end_token())});
  }

 private:
  enum class Special { Parsed, SpelledOut };

  static std::optional<Token> if_any(Token token) {
    return token != LLAMA_TOKEN_NULL ? std::optional(token) : std::nullopt;
  }

  [[nodiscard]] std::string spelling(std::optional<Token> token) const {
    return token ? llama_vocab_get_text(vocabulary_, *token) : "";
  }

  [[nodiscard]] bool has_any(const std::vector<Token>& tokens, llama_token_attr kind) const {
    return std::ranges::any_of(tokens, [&](Token token) {
      return (llama_vocab_get_attr(vocabulary_, token) & kind) != 0;
    });
  }

  [[nodiscard]] std::vector<Token> tokenize_in_pieces(std::string_view text,
                                                      Special special) const {
    const bool uses_regex = llama_vocab_type(vocabulary_) == LLAMA_VOCAB_TYPE_BPE;
    std::vector<Token> tokens;
    while (!text.empty()) {
      const std::size_t length = uses_regex ? safe_length(text) : text.size();
      std::vector<Token> piece(length + 8);
      const auto run = [&] {
        // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): `length` bounds it.
        return llama_tokenize(vocabulary_, text.data(), static_cast<std::int32_t>(length),
                              piece.data(), static_cast<std::int32_t>(piece.size()),
                              /*add_special=*/false, special == Special::Parsed);
      };
      const std::int32_t count = run();
      piece.resize(std::abs(count));
      if (count < 0) run();
      tokens.insert(tokens.end(), piece.begin(), piece.end());
      text.remove_prefix(length);
    }
    return tokens;
  }

  const llama_model* model_;
  const llama_vocab* vocabulary_;
};

}  // namespace

std::unique_ptr<LlamaVocabulary> make_vocabulary(const llama_model* model) {
  return std::make_unique<LoadedVocabulary>(model);
}

}  // namespace bitlathe
