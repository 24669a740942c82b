#pragma once

#include <memory>
#include <string>

#include "runtimes/chat_template.h"

namespace bitlathe {

struct JinjaSources {
  std::string usual;
  /// Empty unless the model has another template for conversations with tools.
  std::string for_tools;
  std::string bos_token;
  std::string eos_token;
};

/// Run by llama.cpp's Jinja library. Throws ErrorCode::Unsupported if that cannot parse it.
std::unique_ptr<ChatTemplate> make_jinja_template(const JinjaSources& sources);

}  // namespace bitlathe
