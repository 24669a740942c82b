// Integer codes of 2 to 8 bits: code = clamp(round((x - offset) / scale) + zero_point), with a true
// division, and value = (code - zero_point) * scale + offset.
#pragma once

#include "codecs/scaled.h"

namespace bitlathe {

bool encode_integers(const ScaledFormat& format, std::span<const float> values,
                     const Scaling& scaling, const CodeRule& rule, std::uint8_t* codes);
void decode_integers(const ScaledFormat& format, const std::uint8_t* codes, const Scaling& scaling,
                     std::span<float> values);

template <int Bits>
inline constexpr ScaledFormat kSignedCodes = {Bits, encode_integers, decode_integers,
                                              -(1 << (Bits - 1)), (1 << (Bits - 1)) - 1};
template <int Bits>
inline constexpr ScaledFormat kUnsignedCodes = {Bits, encode_integers, decode_integers, 0,
                                                (1 << Bits) - 1};

bool encode_by_threshold(const ScaledFormat& format, std::span<const float> values,
                         const Scaling& scaling, const CodeRule& rule, std::uint8_t* codes);
void decode_by_threshold(const ScaledFormat& format, const std::uint8_t* codes,
                         const Scaling& scaling, std::span<float> values);

/// The arithmetic of rowwise.h, where each scale is a threshold. It divides by the threshold first,
/// and so sees ties that the rounding of threshold / 127 would hide.
inline constexpr ScaledFormat kThresholdCodes = {8, encode_by_threshold, decode_by_threshold};

}  // namespace bitlathe
