// SentencePiece's tokenizer.model is a protobuf message, of which these fields are needed:
//
//   1 each piece:  1 text, 2 score (f32), 3 type
//   2 trainer:     3 kind (2 is BPE), 35 byte_fallback
//   3 normalizer:  1 name, 3 add_dummy_prefix, 4 remove_extra_whitespaces
#include <utility>

#include "core/fail.h"
#include "files/io/byte_cursor.h"
#include "files/io/limits.h"
#include "files/stored/checks.h"
#include "models/vocabulary.h"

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

Token read_piece(Fields piece) {
  Token token = {"", TokenType::Normal};
  while (piece.next()) {
    if (piece.id == 1) token.text = piece.bytes;
    if (piece.id == 2 && piece.bytes.size() == 4) token.score = number_at<float>(piece.bytes);
    if (piece.id == 3) token.type = static_cast<TokenType>(piece.number);
  }
  if (token.type < TokenType::Normal || token.type > TokenType::Byte) piece.refuse();
  return token;
}

}  // namespace

void read_sentencepiece(const std::filesystem::path& path, Vocabulary& vocabulary) {
  const InputFile file(path);
  const std::string contents = file.contents(limits::kJsonBytes);
  std::size_t count = 0;
  bool is_bpe = false;
  bool has_bytes = false;
  bool keeps_letters = false;
  bool keeps_spaces = false;
  vocabulary.adds_space = true;
  Fields model(file, contents);
  while (model.next()) {
    Fields part(file, model.bytes);
    if (model.id == 1 && count == vocabulary.tokens.size()) {
      fail(ErrorCode::BadFile, "{} has more than the model's {} tokens, so it is not its tokenizer",
           path.string(), count);
    }
    if (model.id == 1) vocabulary.tokens[count++] = read_piece(part);
    while (model.id == 2 && part.next()) {
      if (part.id == 3) is_bpe = part.number == 2;
      if (part.id == 35) has_bytes = part.number != 0;
    }
    while (model.id == 3 && part.next()) {
      if (part.id == 1) keeps_letters = part.bytes == "identity";
      if (part.id == 3) vocabulary.adds_space = part.number != 0;
      if (part.id == 4) keeps_spaces = part.number == 0;
    }
  }
  if (count == 0) model.refuse();
  if (!is_bpe || !has_bytes) {
    fail(
        ErrorCode::Unsupported,
        "{} is not BPE with byte_fallback, the kind of SentencePiece that llama.cpp runs for these "
        "families",
        path.string());
  }
  if (!keeps_letters || !keeps_spaces) {
    vocabulary.warnings.emplace_back(
        "tokenizer.model normalizes letters or spaces, which llama.cpp will not do");
  }
}

}  // namespace bitlathe
