#pragma once

#include <string_view>

#include "files/io/json.h"

namespace bitlathe {

/// Editors on Windows put it at the start of a file.
inline constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

/// Valid UTF-8, with no NUL.
inline bool is_utf8_text(std::string_view text) {
  // Quoting replaces whatever is not UTF-8.
  return text.find('\0') == std::string_view::npos &&
         Json::parse(json_quoted(text), "a text").text() == text;
}

}  // namespace bitlathe
