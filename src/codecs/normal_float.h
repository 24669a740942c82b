// NF4: each 4-bit code indexes sixteen quantiles of a normal distribution, scaled to [-1, 1], with
// an exact zero. A value takes the nearest, or the lower of two.
#pragma once

#include "codecs/scaled.h"

namespace bitlathe {

bool encode_nf4(const ScaledFormat& format, std::span<const float> values, const Scaling& scaling,
                const CodeRule& rule, std::uint8_t* codes);
void decode_nf4(const ScaledFormat& format, const std::uint8_t* codes, const Scaling& scaling,
                std::span<float> values);

alignas(64) inline constexpr float kNf4Levels[16] = {
    -1.0F,         -0.6961928F, -0.52507305F, -0.39491749F, -0.28444138F, -0.18477343F,
    -0.091050036F, 0.0F,        0.0795803F,   0.1609302F,   0.2461123F,   0.33791524F,
    0.44070983F,   0.562617F,   0.72295684F,  1.0F};

inline constexpr ScaledFormat kNf4 = {.bits = 4,
                                      .encode = encode_nf4,
                                      .decode = decode_nf4,
                                      .largest = 1,
                                      .widest_gap = kNf4Levels[1] - kNf4Levels[0],
                                      .group_size = 64};

}  // namespace bitlathe
