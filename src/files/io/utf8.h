#pragma once

#include <string>
#include <string_view>

#include "files/io/json.h"

namespace bitlathe {

/// Editors on Windows put it at the start of a file.
inline constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

/// With U+FFFD in place of whatever is not UTF-8, as a path may hold.
inline std::string valid_utf8(std::string_view text) {
  return std::string(Json::parse(json_quoted(text), "a text").text());
}

/// Valid UTF-8, with no NUL.
inline bool is_utf8_text(std::string_view text) {
  return text.find('\0') == std::string_view::npos && valid_utf8(text) == text;
}

}  // namespace bitlathe
