#pragma once

#include <string_view>

namespace bitlathe {

/// The release, as "major.minor.patch".
std::string_view version();

/// The instruction set that kernels run on, such as "AVX2".
std::string_view simd_target();

}  // namespace bitlathe
