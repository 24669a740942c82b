#pragma once

#include "codecs/scaled.h"

namespace bitlathe {

/// The values that are further from what they became than rounding to the format's codes explains.
std::size_t count_clipped_values(const ScaledFormat& format, std::span<const float> original,
                                 const float* restored, const Scaling& scaling);

}  // namespace bitlathe
