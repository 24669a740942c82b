#pragma once

#include <string_view>

namespace bitlathe {

/// The release, as "major.minor.patch".
std::string_view version();

/// The instruction set that kernels run on, such as "AVX2".
std::string_view simd_target();

/// The optional runtimes that this build can run models with, such as "llama.cpp", with commas
/// between.
std::string_view runtimes();

}  // namespace bitlathe
