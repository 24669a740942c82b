#include "core/fail.h"

#include <fmt/format.h>

namespace bitlathe {

void throw_error(ErrorCode code, fmt::string_view format, fmt::format_args arguments) {
  throw Error(code, fmt::vformat(format, arguments));
}

}  // namespace bitlathe
