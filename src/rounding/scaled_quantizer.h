// Separate scales under error feedback. They are all chosen first, so the columns may be taken in
// any order, and the file needs no table of each column's group.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "rounding/feedback_factor.h"
#include "rounding/scale_rule.h"
#include "tensor/scaled_tiles.h"

namespace bitlathe {

/// What an error in each column is expected to cost, in the order of the matrix.
struct ColumnCosts {
  /// All alike.
  explicit ColumnCosts(std::size_t columns) : weights(columns, 1), steadiness(columns, 1) {}
  explicit ColumnCosts(const FeedbackFactor& factor);

  std::vector<float> weights;
  /// From 0 to 1: how much of a value's nearness to a level outlasts the errors fed back into it.
  std::vector<float> steadiness;
};

/// Tries narrower and wider ranges for each scale of some whole, finite rows, and keeps the best.
QuantizationParams search_scales(const ScaleRule& rule, const ColumnCosts& costs,
                                 std::span<const float> rows);

/// Chooses and packs the codes of up to kPanelRows rows, which are `panel` of the scales' matrix.
void round_to_scales(const ScaleRule& rule, const FeedbackFactor& factor, const ScaleWindow& scales,
                     Tile panel, const float* rows, std::byte* out);

}  // namespace bitlathe
