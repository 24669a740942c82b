// A tokenizer's tokens and the way it splits text, from any of the files that may hold them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "files/io/json.h"

namespace bitlathe {

/// Numbered as in GGUF and in SentencePiece.
enum class TokenType : std::int32_t { Normal = 1, Unknown, Control, UserDefined, Unused, Byte };

/// The score of a token that no merge makes.
inline constexpr float kLowestScore = -1e9F;

struct Token {
  /// Empty for an id that the tokenizer does not use.
  std::string text;
  TokenType type = TokenType::Unused;
  /// For SentencePiece: of the tokens that two neighbours could become, the highest is made first.
  float score = 0;
};

struct Vocabulary {
  /// `size` is the number of rows in the model's embedding.
  explicit Vocabulary(std::size_t size) : tokens(size) {}

  /// By id.
  std::vector<Token> tokens;
  /// llama.cpp's name for the way a byte-level tokenizer splits text. Empty for SentencePiece.
  std::string_view splitter;
  /// Byte-level only: two tokens with a space between, in order of priority.
  std::vector<std::string> merges;
  /// SentencePiece only.
  bool adds_space = false;
  std::vector<std::string> warnings;

  /// Takes a token that is matched whole in the text. `flags` has "special" and the like.
  void add(std::size_t id, std::string_view text, const Json& flags);
};

/// The tokenizers library's tokenizer.json, with its added tokens.
void read_tokenizer_json(const Json& tokenizer, Vocabulary& vocabulary);
/// vocab.json and merges.txt, which do not say how text is split.
void read_vocab_and_merges(const Json& vocab, std::string_view merges, Vocabulary& vocabulary);
/// SentencePiece's tokenizer.model.
void read_sentencepiece(const std::filesystem::path& path, Vocabulary& vocabulary);

}  // namespace bitlathe
