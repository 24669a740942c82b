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
/// How SentencePiece writes a space.
inline constexpr std::string_view kSpaceMark = "\u2581";

struct TokenEntry {
  /// Empty for an id that the tokenizer does not use.
  std::string text;
  TokenType type = TokenType::Unused;
  /// SentencePiece: of the tokens that two neighbours could become, the highest is made first.
  /// Unigram: the log of a probability.
  float score = 0;
  /// Whether the token swallows the whitespace after it.
  bool strips_right = false;
};

enum class Algorithm : std::uint8_t {
  /// BPE over bytes, within the words that a splitter finds.
  ByteLevel,
  /// BPE over characters, with a token for each byte of the others.
  SentencePiece,
  /// The same, but by a list of merges, which cross no line's end. llama.cpp always adds a BOS.
  Gemma4,
  WordPiece,
  Unigram,
};

/// What is done to a text before it is split, so far as llama.cpp can do it.
struct Normalization {
  /// SentencePiece and Unigram.
  bool adds_space = false;
  /// WordPiece.
  bool lowers_case = false;
  bool strips_accents = false;
  /// Unigram. The map is SentencePiece's precompiled_charsmap.
  bool merges_spaces = false;
  bool composes = false;
  std::string character_map;
};

struct Vocabulary {
  /// `size` is the number of rows in the model's embedding.
  explicit Vocabulary(std::size_t size) : tokens(size) {}

  /// By id.
  std::vector<TokenEntry> tokens;
  Algorithm algorithm = Algorithm::ByteLevel;
  Normalization normalization;
  /// Byte-level only: llama.cpp's name for the way that text is split.
  std::string_view splitter;
  /// Two tokens with a space between, in order of priority.
  std::vector<std::string> merges;
  std::vector<std::string> warnings;

  /// Takes a token of the tokenizer's own list. `source` names that in messages.
  void put(std::size_t id, TokenEntry token, const std::filesystem::path& source);
  /// Takes a token that is matched whole in the text. `flags` has "special" and the like.
  void add(std::size_t id, std::string_view text, const Json& flags);
  /// Says "KIND, such as TOKEN, FATE" for the first token of each kind.
  void warn_of_token(std::string_view kind, std::string_view token, std::string_view fate);
};

// Parts of tokenizer.json.

/// The steps of a stage, with any Sequence opened. `list` is the key of a Sequence's steps.
std::vector<Json> steps_of(const Json& stage, std::string_view list);
/// Those of the normalizer, then those of the pre-tokenizer.
std::vector<Json> preparing_steps(const Json& tokenizer);
/// For a Metaspace step.
bool prepends_space(const Json& metaspace);
/// An object from texts to ids.
void read_tokens(const Json& vocab, Vocabulary& vocabulary);
void read_added_tokens(const Json& tokenizer, Vocabulary& vocabulary);
std::string decode_base64(const Json& text);
[[noreturn]] void refuse_tokenizer(const Json& part, std::string_view fault);

// These read a tokenizer.json of each kind.

void read_bpe(const Json& tokenizer, Vocabulary& vocabulary);
void read_word_piece(const Json& tokenizer, Vocabulary& vocabulary);
void read_unigram(const Json& tokenizer, Vocabulary& vocabulary);

// These read the files that may stand in its place.

/// vocab.json and merges.txt, which do not say how text is split.
void read_vocab_and_merges(const Json& vocab, std::string_view merges, Vocabulary& vocabulary);
/// BERT's vocab.txt.
void read_word_list(std::string_view lines, Vocabulary& vocabulary);
/// Mistral's tekken.json.
void read_tekken(const Json& tekken, Vocabulary& vocabulary);
/// SentencePiece's tokenizer.model.
void read_sentencepiece(const std::filesystem::path& path, Vocabulary& vocabulary);
/// XLM-RoBERTa's sentencepiece.bpe.model, which holds a Unigram model despite its name.
void read_fairseq_sentencepiece(const std::filesystem::path& path, Vocabulary& vocabulary);

/// Gives WordPiece's tokens as llama.cpp spells them: it marks those that start a word, and not
/// those that go on with one.
void mark_word_starts(std::vector<TokenEntry>& tokens);

}  // namespace bitlathe
