#pragma once

#include <fmt/format.h>

#include "bitlathe/error.h"

namespace bitlathe {

[[noreturn]] void throw_error(ErrorCode code, fmt::string_view format, fmt::format_args arguments);

/// Throws an Error. The message says what is wrong, where, and what would work.
template <class... Args>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Args...> format, Args&&... arguments) {
  throw_error(code, format.get(), fmt::make_format_args(arguments...));
}

}  // namespace bitlathe
