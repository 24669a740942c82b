// Choice of instruction set. Kernels are compiled for AVX3_DL (AVX-512 with VNNI), AVX3, AVX2 and
// SSE2 on x86, and for the NEON targets on Arm; Highway picks the best one at run time.
#pragma once

#include <string_view>
#include <vector>

namespace bitlathe {

/// The targets that this build has and this CPU runs, best first.
std::vector<std::string_view> simd_targets();

/// Makes the whole process use one of simd_targets(). For tests and benchmarks: no kernel may be
/// running meanwhile.
void use_simd_target(std::string_view name);

}  // namespace bitlathe
