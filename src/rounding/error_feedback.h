// Error feedback, as in GPTQ. A row's columns are rounded in turn, and each error is taken from the
// columns still to come, in the shares that best keep the row's products with real inputs. Rows do
// not affect one another, so a panel of them is rounded at once and the updates are matrix
// products.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "codecs/blocks/panel_search.h"
#include "rounding/blas.h"
#include "rounding/feedback_factor.h"

namespace bitlathe {

inline constexpr std::size_t kPanelRows = GroupPanel::kRows;

/// What a number format gives the loop. A column's position is its place in the factor's order.
struct PanelQuantizer {
  /// The columns that are rounded together: 1, 16 or 32.
  std::size_t group_values;
  /// Rounds the group at `position`, and gives its errors over the factor's diagonal. Both arrays
  /// are [position][kPanelRows] from there on, and `values` reaches the end of the rows.
  std::function<void(std::size_t position, const float* values, float* errors)> round_group;
};

/// Rounds up to kPanelRows rows on the calling thread. Returns their loss: the squared error of
/// their products, in the factor's units.
double round_panel(const FeedbackFactor& factor, blas::View<const float> rows, std::size_t count,
                   const PanelQuantizer& quantizer);

/// The order that a factor needs for these formats. One that suits several suits each less well.
ActOrder act_order_for(std::span<const BlockFormat* const> formats);

/// round_panel for any number of whole rows, to GGUF blocks.
double round_to_blocks(const BlockFormat& format, const FeedbackFactor& factor,
                       std::span<const float> rows, std::byte* out);

}  // namespace bitlathe
