// Plain floating-point formats. Narrowing rounds to nearest, ties to even; past `largest` it gives
// infinity, and NaN stays NaN.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "codecs/codec.h"

namespace bitlathe {

inline constexpr float kLargestF16 = 65504.0F;
inline constexpr float kLargestBf16 = 0x1.FEp127F;

void encode_f64(const EncodeInput& input, std::byte* out);
void encode_f32(const EncodeInput& input, std::byte* out);
void encode_f16(const EncodeInput& input, std::byte* out);
void encode_bf16(const EncodeInput& input, std::byte* out);

void decode_f64(const std::byte* in, std::span<float> out);
void decode_f32(const std::byte* in, std::span<float> out);
void decode_f16(const std::byte* in, std::span<float> out);
void decode_bf16(const std::byte* in, std::span<float> out);

/// The index of the first value that is NaN or of a magnitude above `largest`.
std::optional<std::size_t> find_unencodable(std::span<const float> values, float largest);

}  // namespace bitlathe
