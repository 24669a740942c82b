// Rounding to GGUF blocks so that the products with real inputs change least: each error is made
// up for by the columns that are still to be rounded.
#pragma once

#include <cstddef>
#include <span>

#include "codecs/blocks/block_format.h"
#include "rounding/feedback_factor.h"

namespace bitlathe {

/// The order that a factor needs for this format. One that suits several suits each less well.
ActOrder act_order_for(std::span<const BlockFormat* const> formats);

/// Encodes whole rows, each independently of the others. Returns their loss: the squared error of
/// their products, in the factor's units. Runs on the calling thread, and is fastest for a multiple
/// of GroupPanel::kRows rows.
double round_with_feedback(const BlockFormat& format, const FeedbackFactor& factor,
                           std::span<const float> rows, std::byte* out);

}  // namespace bitlathe
