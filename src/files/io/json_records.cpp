#include "files/io/json_records.h"

#include <algorithm>
#include <utility>

#include "core/fail.h"
#include "core/text.h"
#include "files/io/limits.h"

namespace bitlathe {
namespace {

constexpr std::size_t kRecordBufferBytes = 65'536;

bool is_json_space(int byte) { return byte == ' ' || byte == '\t' || byte == '\r' || byte == '\n'; }

}  // namespace

int JsonRecords::peek() {
  if (taken_ == buffer_.size()) {
    buffer_.resize(std::min(kRecordBufferBytes, file_.size() - offset_));
    file_.read(offset_, std::as_writable_bytes(std::span(buffer_)));
    offset_ += buffer_.size();
    taken_ = 0;
  }
  return buffer_.empty() ? kEnd : static_cast<unsigned char>(buffer_[taken_]);
}

char JsonRecords::take() {
  const char byte = buffer_[taken_++];
  if (byte == '\n' || (byte == '\r' && peek() != '\n')) ++line_;
  return byte;
}

int JsonRecords::skip_space() {
  // Files that were joined have a BOM at the start of each, and no JSON starts with its bytes.
  for (int byte = peek();; byte = peek()) {
    if (!is_json_space(byte) && byte != 0xEF && byte != 0xBB && byte != 0xBF) return byte;
    take();
  }
}

std::string JsonRecords::take_value() {
  std::string text;
  std::size_t depth = 0;
  bool in_string = false;
  bool is_escaped = false;
  char previous = ',';
  while (peek() != kEnd && text.size() <= limits::kJsonBytes) {
    // A record that was cut short runs into the next.
    if (!in_string && peek() == '{' && previous != ',' && previous != ':' && previous != '[') break;
    const char byte = text.append(1, take()).back();
    if (in_string && byte == '\n') break;
    if (std::exchange(is_escaped, in_string && !is_escaped && byte == '\\')) continue;
    if (byte == '"') in_string = !in_string;
    if (in_string || is_json_space(byte)) continue;
    previous = byte;
    if (byte == '{' || byte == '[') ++depth;
    if (byte == '}' || byte == ']') --depth;
    if (depth == 0) break;
  }
  return text;
}

std::string JsonRecords::place() const {
  return fmt::format("{}, line {}", file_.path().string(), line_);
}

std::optional<JsonRecord> JsonRecords::next() {
  // Commas at the top are harmless, however many there are.
  int first = skip_space();
  for (; first == ',' || first == (is_in_list_ ? ']' : '['); first = skip_space()) {
    if (take() != ',') is_in_list_ = !is_in_list_;
  }
  if (first == kEnd && !is_in_list_) return std::nullopt;
  if (first == kEnd) {
    fail(ErrorCode::BadFile, "{}: the file is cut short within a list; download or copy it again",
         place());
  }
  if (first != '{' && first != '[' && first != '"') {
    fail(ErrorCode::BadFile,
         "{} has something that is not a JSON record; remove it, or end the name in .txt if the "
         "file is plain text",
         place());
  }

  JsonRecord record = {{}, line_, is_in_list_, false};
  const std::string source = place();
  const std::string text = take_value();
  try {
    record.value = Json::parse(text, source);
  } catch (const Error& error) {
    // The parser counts lines from the start of the record.
    const std::string reason = replaced(replaced(error.what(), "at line 1, column", "at column"),
                                        "error at line", "error at the record's line");
    fail(error.code(), "{}; mend or remove that record", reason);
  }
  record.ends_list = is_in_list_ && skip_space() == ']';
  return record;
}

}  // namespace bitlathe
