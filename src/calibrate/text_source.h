// The text that a language model is calibrated and measured on: what the user names, and the chunks
// of tokens that come of it. docs/calibration-text.md describes both.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "calibrate/text_file.h"
#include "runtimes/llama_vocabulary.h"

namespace bitlathe {

/// Pieces of text that are each run on their own, as llama-imatrix and llama-perplexity cut them.
using TextChunks = std::vector<std::vector<Token>>;

inline constexpr std::size_t kDefaultTokens = 16'384;

/// The word for text that the model writes itself, in place of a file's name.
inline constexpr std::string_view kOwnText = "auto";

struct CalibrationRecipe {
  /// Files of text, and perhaps kOwnText. For ONNX, one path of samples.
  std::vector<std::string> data;
  /// 0 for kDefaultTokens.
  std::size_t tokens = 0;
  /// 0 for 512, or the model's context if that is shorter.
  std::size_t chunk_tokens = 0;
  std::size_t memory_limit = 0;
  /// Empty for "auto".
  std::string device = {};
  /// Whether the model writes as many tokens again, beside whatever `data` gives.
  bool adds_own_text = false;
};

class TextSource {
 public:
  /// Reads and checks the files at once, as far as the recipe's tokens and a few chunks more could
  /// need.
  explicit TextSource(const CalibrationRecipe& recipe);

  /// Those that the sources share.
  [[nodiscard]] std::size_t tokens() const { return tokens_; }
  /// Those that the model writes on top. None of them is held out.
  [[nodiscard]] std::size_t added_tokens() const { return adds_own_text_ ? tokens_ : 0; }
  /// Of the content and the number of tokens, and not of the files' names.
  [[nodiscard]] std::string fingerprint() const;
  [[nodiscard]] bool names_own_text() const { return names_own_text_; }
  [[nodiscard]] bool has_own_text() const { return names_own_text_ || adds_own_text_; }
  [[nodiscard]] const std::vector<TextFile>& files() const { return files_; }

 private:
  std::size_t tokens_;
  bool names_own_text_ = false;
  bool adds_own_text_;
  std::vector<TextFile> files_;
};

/// Throws if a TextSource would.
void check_text_files(const CalibrationRecipe& recipe);

/// Chooses a sequence's token at `position`, from the logits after the one before: none at 0. It is
/// called in order of position, perhaps for several sequences at once on different threads.
using NextToken =
    std::function<Token(std::size_t sequence, std::size_t position, std::span<const float> logits)>;
/// Runs the model on sequences of `length` tokens, at most 256, which `next` chooses and keeps.
using TextWriter =
    std::function<void(std::size_t sequences, std::size_t length, const NextToken& next)>;

struct ChunkedText {
  TextChunks chunks;
  TextChunks held_out;
  std::vector<std::string> warnings;
};

/// Every chunk has `chunk_tokens` tokens, and the sources take turns. A short text holds out fewer
/// than `held_out_chunks`, but at least one. `write` is called once if the source has_own_text().
ChunkedText prepare_text(const TextSource& source, const LlamaVocabulary& vocabulary,
                         std::size_t chunk_tokens, std::size_t held_out_chunks,
                         const TextWriter& write);

}  // namespace bitlathe
