// Conversations, and the Jinja template with which a model spells them out.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace bitlathe {

struct ToolCall {
  std::string name;
  /// A JSON value, which is nearly always an object.
  std::string arguments;
  /// Empty if the data has none.
  std::string id = {};
};

struct Turn {
  /// "system", "user", "assistant", "tool", or a role of the template's own.
  std::string role;
  /// The parts of its content, which is mostly in one.
  std::vector<std::string> texts;
  std::vector<ToolCall> tool_calls = {};
  /// Whatever else a template may ask for, such as "reasoning_content", as JSON values.
  std::map<std::string, std::string> extras = {};
};

struct Conversation {
  std::vector<Turn> turns;
  /// The functions on offer: a JSON object for each, in OpenAI's form.
  std::vector<std::string> tools = {};
};

class ChatTemplate {
 public:
  enum class Ending { AfterLastTurn, WithGenerationPrompt };

  virtual ~ChatTemplate() = default;

  [[nodiscard]] virtual bool takes_system_turns() const = 0;
  [[nodiscard]] virtual bool takes_tool_calls() const = 0;
  /// Throws ErrorCode::BadFile, with the template's reason alone, if the template refuses it.
  [[nodiscard]] virtual std::string render(const Conversation& conversation,
                                           Ending ending) const = 0;
};

}  // namespace bitlathe
