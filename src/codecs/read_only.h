// Types that other tools write. bitlathe decodes them, and has no encoder for them.
//
//   gguf_nvfp4  64 values: four E4M3 scales without signs, then for each scale 8 bytes, of which
//               byte j holds E2M1 values j (low) and j + 8
//   f8_e4m3     GGUF's name for E4M3 (see small_floats.h)
//   f8_e8m0     2^(byte - 127); 255 is NaN
//   f8_*fnuz    E4M3 and E5M2 with a bias that is larger by one, no infinity, and NaN for -0
//   f4          two E2M1 values in a byte, the first in its low half
#pragma once

#include <cstddef>
#include <span>

namespace bitlathe {

void decode_gguf_nvfp4(const std::byte* in, std::span<float> out);
void decode_f8_e4m3(const std::byte* in, std::span<float> out);
void decode_f8_e8m0(const std::byte* in, std::span<float> out);
void decode_f8_e4m3fnuz(const std::byte* in, std::span<float> out);
void decode_f8_e5m2fnuz(const std::byte* in, std::span<float> out);
void decode_f4(const std::byte* in, std::span<float> out);

}  // namespace bitlathe
