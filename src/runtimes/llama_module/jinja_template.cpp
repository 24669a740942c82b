#include "runtimes/llama_module/jinja_template.h"

#include "core/fail.h"

#ifdef BITLATHE_HAS_JINJA

#include <fmt/ranges.h>
#include <llama-common/jinja/caps.h>
#include <llama-common/jinja/parser.h>
#include <llama-common/json.h>

#include <ctime>
#include <exception>
#include <optional>

#include "core/text.h"

namespace bitlathe {
namespace {

// Some templates state today's date, which must not change the result: 15 January 2026.
constexpr std::time_t kToday = 1'768'471'200;

/// The library quotes the template's source, and gives the reason last.
std::string reason_of(const std::exception& error) {
  const std::string_view text = error.what();
  const std::size_t last = text.rfind("Error: ");
  std::string_view reason = last == std::string_view::npos ? text : text.substr(last + 7);
  reason = reason.substr(0, reason.find('\n'));
  return fmt::format("{:.200}", replaced(reason, "Jinja Exception: ", ""));
}

struct Program {
  explicit Program(const std::string& text)
      : lexed(jinja::lexer().tokenize(text)),
        statements(jinja::parse_from_tokens(lexed)),
        takes(jinja::caps_get(statements)) {}

  jinja::lexer_result lexed;
  jinja::program statements;
  /// What the library found by trying the template.
  jinja::caps takes;
};

common_json content_of(const Turn& turn, const jinja::caps& takes) {
  if (takes.supports_string_content && (turn.texts.size() < 2 || !takes.supports_typed_content))
    return common_json::make(fmt::to_string(fmt::join(turn.texts, "\n")));
  common_json parts = common_json::array();
  for (const std::string& text : turn.texts)
    parts.push_back(common_json::object({{"type", "text"}, {"text", text}}));
  return parts;
}

common_json call_of(const ToolCall& call, const jinja::caps& takes) {
  common_json function = common_json::object({{"name", call.name}});
  function["arguments"] = takes.supports_object_arguments ? common_json::parse(call.arguments)
                                                          : common_json::make(call.arguments);
  common_json whole = common_json::object({{"type", "function"}, {"function", function}});
  if (!call.id.empty()) whole["id"] = call.id;
  return whole;
}

common_json messages_of(const Conversation& conversation, const Program& program) {
  common_json messages = common_json::array();
  for (const Turn& turn : conversation.turns) {
    // OpenAI's newer word for the system's turn.
    const bool is_system = turn.role == "developer" && !contains(program.lexed.source, "developer");
    common_json message = common_json::object({{"role", is_system ? "system" : turn.role}});
    message["content"] = content_of(turn, program.takes);
    if (!turn.tool_calls.empty()) message["tool_calls"] = common_json::array();
    for (const ToolCall& call : turn.tool_calls)
      message["tool_calls"].push_back(call_of(call, program.takes));
    for (const auto& [key, value] : turn.extras) message[key] = common_json::parse(value);
    messages.push_back(message);
  }
  return messages;
}

class JinjaTemplate final : public ChatTemplate {
 public:
  explicit JinjaTemplate(const JinjaSources& sources) : sources_(sources), usual_(sources.usual) {
    if (!sources.for_tools.empty()) for_tools_.emplace(sources.for_tools);
  }

  [[nodiscard]] bool takes_system_turns() const override {
    return usual_.takes.supports_system_role;
  }
  [[nodiscard]] bool takes_tool_calls() const override {
    return for_tools_ || usual_.takes.supports_tool_calls;
  }

  [[nodiscard]] std::string render(const Conversation& conversation, Ending ending) const override {
    const bool has_tools = !conversation.tools.empty();
    const Program& program = has_tools && for_tools_ ? *for_tools_ : usual_;
    try {
      common_json variables =
          common_json::object({{"messages", messages_of(conversation, program)},
                               {"bos_token", sources_.bos_token},
                               {"eos_token", sources_.eos_token},
                               {"add_generation_prompt", ending == Ending::WithGenerationPrompt}});
      variables["tools"] = common_json::parse(
          has_tools ? fmt::format("[{}]", fmt::join(conversation.tools, ",")) : "null");
      jinja::context context(program.lexed.source);
      context.current_time = kToday;
      jinja::global_from_json(context, variables, /*mark_input=*/false);
      const jinja::value output = jinja::runtime(context).execute(program.statements);
      return jinja::runtime::gather_string_parts(output)->as_string().str();
    } catch (const std::exception& error) {
      fail(ErrorCode::BadFile, "{}", reason_of(error));
    }
  }

 private:
  JinjaSources sources_;
  Program usual_;
  std::optional<Program> for_tools_;
};

}  // namespace

std::unique_ptr<ChatTemplate> make_jinja_template(const JinjaSources& sources) {
  try {
    return std::make_unique<JinjaTemplate>(sources);
  } catch (const std::exception& error) {
    fail(ErrorCode::Unsupported, "llama.cpp cannot read the model's chat template ({})",
         reason_of(error));
  }
}

}  // namespace bitlathe

#else

namespace bitlathe {

std::unique_ptr<ChatTemplate> make_jinja_template(const JinjaSources& /*sources*/) {
  fail(ErrorCode::Unsupported,
       "this bitlathe runs no chat template, because its llama.cpp came without the headers of its "
       "Jinja library (./dev build installs one that has them)");
}

}  // namespace bitlathe

#endif
