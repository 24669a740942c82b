// SentencePiece's tokenizer.model is a protobuf message, of which these fields are needed:
//
//   1 each piece:  1 text, 2 score (f32), 3 type
//   2 trainer:     3 kind (1 is Unigram, 2 is BPE), 35 byte_fallback
//   3 normalizer:  1 name, 2 precompiled_charsmap, 3 add_dummy_prefix, 4 remove_extra_whitespaces
#include <utility>

#include "core/fail.h"
#include "core/text.h"
#include "files/io/byte_cursor.h"
#include "files/io/limits.h"
#include "files/stored/checks.h"
#include "models/tokenizers/vocabulary.h"

namespace bitlathe {
namespace {

/// Steps through the fields of one protobuf message.
class Fields {
 public:
  Fields(const InputFile& file, std::string_view message) : file_(file), rest_(message) {}

  bool next() {
    constexpr std::uint64_t kVarint = 0;
    constexpr std::uint64_t kFixed64 = 1;
    constexpr std::uint64_t kSized = 2;
    constexpr std::uint64_t kFixed32 = 5;
    if (rest_.empty()) return false;
    const std::uint64_t tag = varint();
    const std::uint64_t wire = tag % 8;
    if (wire != kVarint && wire != kFixed64 && wire != kSized && wire != kFixed32) refuse();
    id = tag / 8;
    number = wire == kVarint ? varint() : 0;
    bytes = take(wire == kSized ? varint() : wire == kFixed32 ? 4 : wire == kFixed64 ? 8 : 0);
    return true;
  }

  [[noreturn]] void refuse() const { fail_wrong_format(file_, "a whole SentencePiece model"); }

  std::uint64_t id = 0;
  std::uint64_t number = 0;
  std::string_view bytes;

 private:
  std::string_view take(std::size_t count) {
    if (count > rest_.size()) refuse();
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }

  std::uint64_t varint() {
    std::uint64_t value = 0;
    for (unsigned shift = 0; shift < 64; shift += 7) {
      const auto byte = static_cast<std::uint8_t>(take(1)[0]);
      value |= std::uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) return value;
    }
    refuse();
  }

  const InputFile& file_;
  std::string_view rest_;
};

TokenEntry read_piece(Fields piece) {
  TokenEntry token = {"", TokenType::Normal};
  while (piece.next()) {
    if (piece.id == 1) token.text = piece.bytes;
    if (piece.id == 2 && piece.bytes.size() == 4) token.score = number_at<float>(piece.bytes);
    if (piece.id == 3) token.type = static_cast<TokenType>(piece.number);
  }
  if (token.type < TokenType::Normal || token.type > TokenType::Byte) piece.refuse();
  if (token.type == TokenType::Byte && !token.text.starts_with("<0x")) piece.refuse();
  // llama.cpp looks for these before it marks spaces.
  if (token.type == TokenType::UserDefined) token.text = replaced(token.text, kSpaceMark, " ");
  return token;
}

/// What a model says beside its pieces, with protobuf's defaults.
struct PieceModel {
  std::size_t pieces = 0;
  std::uint64_t kind = 1;
  bool has_bytes = false;
  bool keeps_letters = false;
};

/// Piece `i` becomes token `first_id + i`.
PieceModel read_pieces(const std::filesystem::path& path, std::size_t first_id,
                       Vocabulary& vocabulary) {
  const InputFile file(path);
  const std::string contents = file.contents(limits::kJsonBytes);
  PieceModel found;
  Normalization& normalization = vocabulary.normalization;
  normalization.adds_space = normalization.merges_spaces = true;
  Fields model(file, contents);
  while (model.next()) {
    Fields part(file, model.bytes);
    if (model.id == 1) vocabulary.put(first_id + found.pieces++, read_piece(part), path);
    while (model.id == 2 && part.next()) {
      if (part.id == 3) found.kind = part.number;
      if (part.id == 35) found.has_bytes = part.number != 0;
    }
    while (model.id == 3 && part.next()) {
      if (part.id == 1) found.keeps_letters = part.bytes == "identity";
      if (part.id == 2) normalization.character_map = part.bytes;
      if (part.id == 3) normalization.adds_space = part.number != 0;
      if (part.id == 4) normalization.merges_spaces = part.number != 0;
    }
  }
  if (found.pieces == 0) model.refuse();
  return found;
}

}  // namespace

void read_sentencepiece(const std::filesystem::path& path, Vocabulary& vocabulary) {
  vocabulary.algorithm = Algorithm::SentencePiece;
  const PieceModel model = read_pieces(path, 0, vocabulary);
  if (model.kind != 2 || !model.has_bytes) {
    fail(
        ErrorCode::Unsupported,
        "{} is not BPE with byte_fallback, the kind of SentencePiece that llama.cpp runs for these "
        "families",
        path.string());
  }
  if (!model.keeps_letters || vocabulary.normalization.merges_spaces) {
    vocabulary.warnings.emplace_back(
        "tokenizer.model normalizes letters or spaces, which llama.cpp will not do");
  }
}

void read_fairseq_sentencepiece(const std::filesystem::path& path, Vocabulary& vocabulary) {
  vocabulary.algorithm = Algorithm::Unigram;
  // fairseq has four special tokens where SentencePiece has three, and a mask after the rest.
  const PieceModel model = read_pieces(path, 1, vocabulary);
  if (model.kind != 1 || model.has_bytes || vocabulary.tokens[1].type != TokenType::Unknown) {
    fail(ErrorCode::Unsupported,
         "{} is not a Unigram model like XLM-RoBERTa's; load it in transformers and save it again, "
         "which writes a tokenizer.json",
         path.string());
  }
  vocabulary.put(0, {"<s>", TokenType::Control}, path);
  vocabulary.put(1, {"<pad>", TokenType::Control}, path);
  vocabulary.put(2, {"</s>", TokenType::Control}, path);
  vocabulary.put(3, {"<unk>", TokenType::Unknown}, path);
  vocabulary.put(model.pieces + 1, {"<mask>", TokenType::Control}, path);
}

}  // namespace bitlathe
