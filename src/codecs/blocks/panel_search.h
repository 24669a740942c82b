// The thorough search: each trial rounds a group's values one after another, in floats. It serves
// error feedback, where each rounding moves the values still to come.
#pragma once

#include <cstddef>
#include <span>

#include "codecs/blocks/block_format.h"

namespace bitlathe {

/// One group from each of kRows rows. Two-dimensional arrays are [value][row].
struct GroupPanel {
  static constexpr std::size_t kRows = 64;

  /// In the order of rounding, which for a grid must keep each eight neighbours as they are.
  const float* values;

  /// An upper triangular matrix U, the same for all rows. Value j's weighted error is
  /// (value - restored) / U[j][j], and that times U[j][k] is taken from each later value k.
  const float* feedback = nullptr;
  std::size_t feedback_stride = 0;

  /// For each row of a format with multipliers: the step, and the base, of multiplier 1.
  const float* step_spacings = nullptr;
  const float* base_spacings = nullptr;

  // The results. Codes are those of BlockTile, and errors are weighted.
  float* steps;
  float* bases;
  float* codes;
  float* errors;
};

void search_panel(const BlockFormat& format, std::span<const Trial> trials,
                  const GroupPanel& panel);

/// Many more trials than a format's own, for when rounding well matters more than speed.
std::span<const Trial> thorough_trials(const BlockFormat& format);

/// Makes a step and a base that search_panel found those of a tile's group. In a format with
/// multipliers, the tile must have the block's scale and offset already.
void store_group(const BlockFormat& format, float step, float base, std::size_t group,
                 BlockTile& tile);

/// What GroupPanel needs to know of a tile's block.
struct Spacings {
  float step;
  float base;
};
Spacings spacings_of(const BlockFormat& format, const BlockTile& tile, std::size_t block);

}  // namespace bitlathe
