// Floats of 8 and 4 bits: a sign, a biased exponent and a mantissa, with subnormals. Rounding is to
// nearest, ties to even.
//
//   E4M3  largest 448;   S.1111.111 is NaN, and there is no infinity
//   E5M2  largest 57344; the upper byte of an f16, with its infinities and NaNs
//   E2M1  0 0.5 1 1.5 2 3 4 6; every code is a number
//
// MXFP4 is E2M1 with a power of two for each 32 values. NVFP4 is E2M1 with an E4M3 for each 16.
#pragma once

#include "codecs/scaled.h"

namespace bitlathe {

bool encode_small_floats(const ScaledFormat& format, std::span<const float> values,
                         const Scaling& scaling, const CodeRule& rule, std::uint8_t* codes);
void decode_small_floats(const ScaledFormat& format, const std::uint8_t* codes,
                         const Scaling& scaling, std::span<float> values);

/// Narrows with no scale. Overflow gives infinity, or else NaN, or else the largest number. NaN
/// stays NaN where the format has one.
void narrow_to_small_floats(const ScaledFormat& format, std::span<const float> values,
                            std::uint8_t* codes);

constexpr ScaledFormat small_float(int bits, int exponent_bits, float largest, float widest_gap,
                                   ScaleKind scale_kind = ScaleKind::Float,
                                   std::size_t group_size = 0) {
  return {.bits = bits,
          .encode = encode_small_floats,
          .decode = decode_small_floats,
          .largest = largest,
          .widest_gap = widest_gap,
          .exponent_bits = exponent_bits,
          .scale_kind = scale_kind,
          .group_size = group_size};
}

inline constexpr ScaledFormat kE4M3 = small_float(8, 4, 448, 32);
inline constexpr ScaledFormat kE5M2 = small_float(8, 5, 57344, 8192);
inline constexpr ScaledFormat kE2M1 = small_float(4, 2, 6, 2);
inline constexpr ScaledFormat kMxfp4 = small_float(4, 2, 6, 2, ScaleKind::PowerOfTwo, 32);
inline constexpr ScaledFormat kNvfp4 = small_float(4, 2, 6, 2, ScaleKind::Fp8, 16);

}  // namespace bitlathe
