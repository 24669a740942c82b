// Weights that were trained on a type's levels (int4, ternary, MXFP4) and then saved as floats. The
// usual search would look for a good step, and these have an exact one.
//
// The formats here have one step for a whole block, and no base.
#pragma once

#include <cstddef>
#include <span>

#include "codecs/blocks/block_format.h"

namespace bitlathe {

/// Whether in every block each value is a level times a step, to the precision of bf16.
bool lies_on_levels(const BlockFormat& format, std::span<const float> values);

/// Writes the blocks that do, and leaves the others in `out` as they are.
void encode_trained_levels(const BlockFormat& format, std::span<const float> values,
                           std::byte* out);

}  // namespace bitlathe
