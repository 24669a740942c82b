// From the records of files to chunks of tokens.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "calibrate/text_file.h"
#include "runtimes/llama_vocabulary.h"

namespace bitlathe {

/// One record as a model reads it.
struct RecordTokens {
  std::vector<Token> tokens = {};
  /// Why the chat template refuses the record, which then has no tokens.
  std::optional<std::string> refusal = {};
  /// What had to change on the way, in words that many records share.
  std::vector<std::string> changes = {};
};

class FileTokenizer {
 public:
  /// Throws if the files hold conversations, and the model has no template for them.
  FileTokenizer(std::span<const TextFile> files, const LlamaVocabulary& vocabulary);

  /// Starts with the model's leading token, once.
  [[nodiscard]] RecordTokens tokenize(const TextRecord& record, const TextFile& file) const;

 private:
  [[nodiscard]] std::string render(Conversation conversation, RecordTokens& result) const;

  const LlamaVocabulary& vocabulary_;
  std::unique_ptr<ChatTemplate> template_;
};

/// Records end to end, which are tokenized as their chunks are asked for.
class TokenStream {
 public:
  TokenStream(const std::vector<const TextFile*>& files, const FileTokenizer& tokenizer,
              std::optional<Token> leading_token, std::size_t chunk_tokens);

  bool has_chunk();
  /// It starts with the leading token. Empty when too little is left.
  std::optional<std::vector<Token>> next_chunk();
  [[nodiscard]] std::size_t tokens_read() const { return tokens_.size(); }

  /// Tells what was changed or left out so far. Throws if that was most of the records.
  void account(std::vector<std::string>& warnings) const;

 private:
  struct Tally {
    std::size_t count = 0;
    /// The file and line of the first.
    std::string place = {};
  };

  bool reaches(std::size_t count);
  /// Where the tokens start that follow the next chunk's leading token.
  std::size_t body_start();

  std::vector<std::pair<const TextFile*, const TextRecord*>> records_;
  const FileTokenizer* tokenizer_;
  std::optional<Token> leading_token_;
  std::size_t body_tokens_;
  bool is_plain_;

  std::size_t records_read_ = 0;
  std::vector<Token> tokens_;
  std::size_t tokens_cut_ = 0;
  std::map<std::string, Tally> changes_;
  Tally refused_;
  std::string first_refusal_;
};

}  // namespace bitlathe
