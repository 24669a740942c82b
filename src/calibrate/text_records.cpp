#include "calibrate/text_records.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "core/fail.h"
#include "core/text.h"

namespace bitlathe {
namespace {

constexpr std::string_view kTurnListKeys[] = {"messages", "conversations", "conversation"};
constexpr std::string_view kTurnKeys[] = {"role",  "from",       "content",
                                          "value", "tool_calls", "function_call"};

// clang-format off
/// Each word for a speaker, and the role that templates know it by.
constexpr std::pair<std::string_view, std::string_view> kSpeakers[] = {
    {"system", "system"}, {"developer", "developer"},
    {"user", "user"}, {"human", "user"},
    {"assistant", "assistant"}, {"gpt", "assistant"}, {"chatgpt", "assistant"}, {"model", "assistant"},
    {"bing", "assistant"}, {"bard", "assistant"}, {"function_call", "assistant"},
    {"tool", "tool"}, {"function", "tool"}, {"observation", "tool"}, {"function_response", "tool"},
    {"ipython", "tool"}};
// clang-format on

/// Tables cannot hold values of changing shape, so data sets often keep those as JSON in a string.
Json unquoted(const Json& value) {
  if (!value.is_text()) return value;
  if (value.text().empty()) return {};
  try {
    return Json::parse(value.text(), value.place());
  } catch (const Error&) {
    value.refuse(ErrorCode::BadFile, "a list or an object is needed, or a string of its JSON");
  }
}

/// One value stands for a list of itself.
std::vector<Json> one_or_more(const Json& value) {
  return value.is_object() ? std::vector{value} : value.items();
}

std::string role_of(const Json& speaker) {
  const std::string word = lower_case(speaker.text());
  for (const auto& [name, role] : kSpeakers) {
    if (name == word) return std::string(role);
  }
  speaker.refuse(ErrorCode::BadFile,
                 "who speaks should be system, user (or human), assistant (or gpt) or tool");
}

ToolCall tool_call_of(const Json& call) {
  const Json function = call["function"] ? call["function"] : call;
  const Json arguments = unquoted(function["arguments"]);
  return {std::string(function["name"].text()), arguments ? arguments.dump() : "{}",
          std::string(call["id"].text_or(""))};
}

void read_content(const Json& content, Turn& turn, std::size_t& other_parts) {
  // A tool may answer with any JSON, and a list of parts is told from that by its "type".
  const auto is_part = [](const Json& part) { return part.is_object() && part["type"].is_text(); };
  if (content.is_text()) {
    turn.texts.emplace_back(content.text());
  } else if (turn.role == "tool" && content &&
             !(content.is_array() && std::ranges::all_of(content.items(), is_part))) {
    turn.texts.push_back(content.dump());
  } else if (content && !content.is_array() && !is_part(content)) {
    content.refuse(ErrorCode::BadFile, "a string or a list of parts is needed");
  } else {
    for (const Json& part : one_or_more(content)) {
      const std::string_view type = part.is_text() ? "" : part["type"].text_or("text");
      if (type.empty() || type == "text" || type == "input_text" || type == "output_text") {
        turn.texts.emplace_back((part.is_text() ? part : part["text"]).text());
      } else {
        ++other_parts;
      }
    }
  }
}

Turn turn_of(const Json& message, std::size_t& other_parts) {
  if (!is_turn(message)) {
    message.refuse(ErrorCode::BadFile, R"(a turn has "role" and "content", or "from" and "value")");
  }
  const Json speaker = message[message["role"] ? "role" : "from"];
  const Json content = message[message.has("value") && !message["content"] ? "value" : "content"];
  Turn turn = {role_of(speaker), {}};
  const bool is_call = lower_case(speaker.text()) == "function_call";
  if (!is_call) read_content(content, turn, other_parts);
  for (const Json& calls :
       {is_call ? content : Json(), message["tool_calls"], message["function_call"]}) {
    for (const Json& call : one_or_more(unquoted(calls)))
      turn.tool_calls.push_back(tool_call_of(call));
  }
  if (!message.has("content") && !message.has("value") && turn.tool_calls.empty())
    content.refuse(ErrorCode::BadFile, "a turn needs it, or tool calls");
  // A table gives every turn every key, with null where it does not apply.
  for (const auto& [key, value] : message.members()) {
    if (value && std::ranges::count(kTurnKeys, key) == 0)
      turn.extras[std::string(key)] = value.dump();
  }
  return turn;
}

/// Adds what a record has beside its turns.
void add_setting(const Json& record, Conversation& conversation) {
  if (conversation.turns.empty()) return;
  const std::string_view system = record["system"].text_or("");
  if (!system.empty() && conversation.turns.front().role != "system")
    conversation.turns.insert(conversation.turns.begin(), {"system", {std::string(system)}});
  for (const Json& tool : one_or_more(unquoted(record[record["tools"] ? "tools" : "functions"]))) {
    const Json spec = unquoted(tool);
    conversation.tools.push_back(
        spec["name"] ? fmt::format(R"({{"type": "function", "function": {}}})", spec.dump())
                     : spec.dump());
  }
}

TextRecord alpaca_record(const Json& value, std::size_t line) {
  std::string request(value["instruction"].text());
  if (const std::string_view input = value["input"].text_or(""); !input.empty())
    request.append("\n\n").append(input);
  return {line, Conversation{
                    {{"user", {request}}, {"assistant", {std::string(value["output"].text())}}}}};
}

TextRecord completion_record(const Json& value, std::size_t line) {
  if (value["prompt"].is_text())
    return {line, std::string(value["prompt"].text()).append(value["completion"].text())};
  std::vector<Json> turns = value["prompt"].items();
  for (const Json& turn : value["completion"].items()) turns.push_back(turn);
  return conversation_record(turns, line);
}

std::vector<Json> turn_lists(const Json& value) {
  std::vector<Json> lists;
  for (const std::string_view key : kTurnListKeys) {
    if (value[key]) lists.push_back(value[key]);
  }
  return lists;
}

[[noreturn]] void refuse_record(const Json& value) {
  std::vector<std::string> keys;
  for (const auto& [key, member] : value.members()) keys.push_back(json_quoted(key));
  fail(ErrorCode::BadFile, R"({}: the record has neither "text" nor "messages", but {:.200}; {})",
       value.place(), keys.empty() ? "no key at all" : fmt::to_string(fmt::join(keys, ", ")),
       is_turn(value) ? R"(put each conversation's turns in one {"messages": [...]})"
                      : "give the one to use such a name");
}

}  // namespace

bool is_turn(const Json& value) {
  return value.is_object() && (value["role"] || (value["from"] && value.has("value")));
}

bool is_text_record(const Json& value) {
  return !turn_lists(value).empty() || value.has("text") ||
         (value["instruction"] && value["output"]) || (value["prompt"] && value["completion"]);
}

TextRecord conversation_record(std::span<const Json> turns, std::size_t line) {
  Conversation conversation;
  std::size_t other_parts = 0;
  for (const Json& turn : turns) conversation.turns.push_back(turn_of(turn, other_parts));
  return {line, std::move(conversation), other_parts};
}

TextRecord text_record(const Json& value, std::size_t line) {
  if (value.is_text()) return {line, std::string(value.text())};
  if (value.is_array()) return conversation_record(value.items(), line);
  if (!is_text_record(value)) refuse_record(value);
  const std::vector<Json> lists = turn_lists(value);
  if (lists.size() > 1 && lists[0].dump() != lists[1].dump()) {
    lists[1].refuse(ErrorCode::BadFile,
                    "the record has another list of turns too; remove one of them");
  }
  // A "text" beside turns is those, in the template of some other model.
  TextRecord record = {line, std::string()};
  if (!lists.empty()) {
    record = conversation_record(unquoted(lists.front()).items(), line);
  } else if (value["instruction"] && value["output"]) {
    record = alpaca_record(value, line);
  } else if (value["prompt"] && value["completion"]) {
    record = completion_record(value, line);
  } else {
    record.content = std::string(value["text"].text_or(""));
  }
  if (auto* conversation = std::get_if<Conversation>(&record.content))
    add_setting(value, *conversation);
  return record;
}

}  // namespace bitlathe
