#include "calibrate/text_file.h"

#include <algorithm>
#include <locale>
#include <utility>

#include "calibrate/text_records.h"
#include "core/fail.h"
#include "core/text.h"
#include "files/io/json_records.h"
#include "files/io/paths.h"

namespace bitlathe {
namespace {

std::size_t valid_utf8_length(std::string_view text) {
  std::mbstate_t state = {};
  const auto* start = reinterpret_cast<const char8_t*>(text.data());
  return std::use_facet<std::codecvt<char32_t, char8_t, std::mbstate_t>>(std::locale::classic())
      .length(state, start, start + text.size(), text.size());
}

std::string read_utf8(const InputFile& file, std::size_t bytes) {
  std::string text = file.head(bytes);
  const std::size_t valid = std::min(valid_utf8_length(text), text.find('\0'));
  // Reading may have stopped within a character.
  if (valid + (text.size() < file.size() ? 3 : 0) < text.size()) {
    fail(ErrorCode::BadFile,
         "{} is not UTF-8 text, from byte {} on (line {}); save it as plain text or JSONL in "
         "UTF-8, without compression",
         file.path().string(), valid, 1 + std::ranges::count(text.substr(0, valid), '\n'));
  }
  text.resize(valid);
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return replaced(replaced(text, "\r\n", "\n"), "\r", "\n");
}

/// By its name, or else by a first record that can be nothing else.
bool holds_records(const InputFile& file) {
  for (const std::string_view ending : {".jsonl", ".json", ".ndjson"}) {
    if (has_ending(file.path(), ending)) return true;
  }
  try {
    JsonRecords records(file);
    const std::optional<JsonRecord> first = records.next();
    return first && first->value.is_object() &&
           (is_turn(first->value) || is_text_record(first->value));
  } catch (const Error&) {
    return false;
  }
}

/// All that a record says, for the hash and for counting its bytes.
std::string spelled_out(const TextRecord& record) {
  if (const auto* text = std::get_if<std::string>(&record.content)) return *text;
  const auto& conversation = std::get<Conversation>(record.content);
  std::string all;
  const auto add = [&](std::string_view text) { all.append(text).push_back('\0'); };
  std::ranges::for_each(conversation.tools, add);
  for (const Turn& turn : conversation.turns) {
    add(turn.role);
    std::ranges::for_each(turn.texts, add);
    for (const ToolCall& call : turn.tool_calls) add(call.name + call.id + call.arguments);
    for (const auto& [key, value] : turn.extras) add(key + value);
  }
  return all;
}

}  // namespace

TextFile read_text_file(const std::string& path, std::size_t bytes) {
  const InputFile input(path);
  TextFile file = {path, !holds_records(input)};
  std::size_t bytes_read = 0;
  const auto keep = [&](TextRecord record) {
    const std::string all = spelled_out(record);
    if (all.empty() && !file.is_plain) return;
    bytes_read += all.size();
    file.hash = file.hash * 1'000'003 + std::hash<std::string>()(all) + (file.is_plain ? 1 : 0);
    file.records.push_back(std::move(record));
  };
  if (file.is_plain) {
    keep({1, read_utf8(input, bytes)});
    return file;
  }

  // UTF-16 and compressed files get the message for their kind, and not the JSON parser's.
  read_utf8(input, 64);
  JsonRecords records(input);
  while (bytes_read < bytes) {
    std::optional<JsonRecord> record = records.next();
    if (!record) break;
    if (!is_turn(record->value) || !record->is_in_list) {
      keep(text_record(record->value, record->line));
      continue;
    }
    // The list itself is a conversation.
    const std::size_t line = record->line;
    std::vector<Json> turns = {record->value};
    std::size_t size = 0;
    while (size < bytes && !record->ends_list && (record = records.next())) {
      size += turns.emplace_back(record->value).dump().size();
    }
    keep(conversation_record(turns, line));
    if (size >= bytes) break;
  }
  if (file.records.empty()) {
    fail(ErrorCode::BadFile,
         "{} has no text and no conversation; give a file with records such as {{\"text\": ...}} "
         "or {{\"messages\": [...]}}",
         path);
  }
  return file;
}

}  // namespace bitlathe
