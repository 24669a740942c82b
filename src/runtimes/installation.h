#pragma once

#include <string_view>

namespace bitlathe {

/// How a message about a missing or mismatched runtime ends.
inline constexpr std::string_view kInstallAgain =
    "in bitlathe's source folder, `pip install --force-reinstall .` or `./dev build` installs "
    "every runtime";

}  // namespace bitlathe
