// What all GGUF block types have in common. A block is one or more groups of values, and
//
//     value = step * level + base
//
// where each value has its own level and each group its own step and base. Encoding is three steps:
// choose_scales, choose_codes and the format's `pack`. Only the last differs between formats.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "codecs/codec.h"

namespace bitlathe {

class Grid;

/// A run of blocks taken apart, small enough to stay in the L1 cache.
struct BlockTile {
  static constexpr std::size_t kValues = 2048;
  static constexpr std::size_t kGroups = kValues / 16;
  static constexpr std::size_t kBlocks = kValues / 32;

  /// For each block, as narrow_scale gives them.
  std::array<std::uint16_t, kBlocks> scale;
  std::array<std::uint16_t, kBlocks> offset;
  /// For each group, in blocks of several: step = scale * scale_multiplier, and
  /// base = -offset * offset_multiplier. A block of one group has step = scale and base = offset.
  std::array<std::int8_t, kGroups> scale_multiplier;
  std::array<std::int8_t, kGroups> offset_multiplier;
  /// The level of each value, or its index where the levels are a table.
  std::array<std::int8_t, kValues> codes;

  /// Derived from the above by resolve_scales.
  std::array<float, kGroups> step;
  std::array<float, kGroups> base;
};

enum class Levels {
  Symmetric,  ///< Whole numbers around zero; no base.
  Affine,     ///< Whole numbers from zero, and a base.
  Table,      ///< kTableLevels; no base.
  Sign,       ///< 1 and -1; no base.
  Fp4,        ///< Twice the numbers of E2M1; no base, and the scale is a power of two.
  Grid,       ///< Chosen several at a time; no base, and odd multipliers.
};

inline constexpr std::array<std::int8_t, 16> kTableLevels = {
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

/// Smaller steps than this would be taken for zero.
inline constexpr float kSmallestFp4Scale = 0x1p-60F;

/// A value's error counts in proportion to its magnitude plus this many times its group's mean
/// magnitude. Least plain squared error would clip the large values, which matter most to a model.
inline constexpr float kMagnitudeFloor = 2;

/// One move of the search for a group's step and base. Each rounds the group from a starting point,
/// refits step and base to those levels by least squares, and is kept if its error is the lowest.
struct Trial {
  enum class From {
    /// The group's range covers `a` levels, from level `b`. Without a base, the range is the value
    /// of largest magnitude, which goes to level -a. On a grid, what goes to level `a` lies the
    /// share `b` of the way from the group's root mean square to its largest magnitude.
    Range,
    /// The best fit so far.
    Best,
    /// The best fit before the block's scales were fixed, moved by `a` and `b` multipliers. The
    /// first such trial fixes them, and every fit from then on is rounded to whole multipliers.
    Multipliers,
  };
  From from;
  float a = 0;
  float b = 0;
  /// On a grid, how many of the points near the values are tried: a multiple of 4.
  std::size_t points = 0;
};

struct BlockFormat {
  std::size_t block_values;
  std::size_t block_bytes;
  std::size_t group_values;
  Levels levels;
  int lowest_level;
  int highest_level;
  /// The range of a group's multipliers, in blocks of several groups.
  int lowest_multiplier = 0;
  int highest_multiplier = 0;
  /// A further factor of the step.
  float multiplier_unit = 1;
  const Grid& (*grid)() = nullptr;
  /// On a grid with shifts, how many values share one.
  std::size_t shift_values = 0;

  /// With no trials, the range is spread over all the levels.
  std::span<const Trial> trials = {};
  /// Replaces `trials` when there are importance weights, if it is not empty.
  std::span<const Trial> weighted_trials = {};

  void (*pack)(const BlockTile& tile, std::size_t blocks, std::byte* out);
  /// Leaves `step` and `base` to resolve_scales.
  void (*unpack)(const std::byte* in, std::size_t blocks, BlockTile& tile);

  [[nodiscard]] constexpr std::size_t groups_per_block() const {
    return block_values / group_values;
  }
  [[nodiscard]] constexpr bool has_single_step() const { return highest_multiplier == 1; }
};

/// Importance weights for a tile whose first value lies in column `first_column`.
struct TileImportance {
  std::span<const float> columns = {};
  std::size_t first_column = 0;
};

// In each of these, the values are whole blocks, and at most a tile of them.

/// Fills everything in `tile` but the codes. For a grid, it fills only the scales.
void choose_scales(const BlockFormat& format, std::span<const float> values,
                   const TileImportance& importance, BlockTile& tile);
/// choose_scales for a format that has_single_step.
void choose_single_steps(const BlockFormat& format, std::span<const float> values,
                         const TileImportance& importance, BlockTile& tile);
/// A grid's multipliers and codes cannot be chosen apart, so one search does it all.
enum class GridGoal { BlockScales, Everything };
void search_grid(const BlockFormat& format, std::span<const float> values,
                 const TileImportance& importance, GridGoal goal, BlockTile& tile);
void resolve_scales(const BlockFormat& format, std::size_t blocks, BlockTile& tile);
/// The nearest scale that can be stored: the bits of an f16, or for Fp4 the e of 2^(e - 128).
std::uint16_t narrow_scale(const BlockFormat& format, float scale);
float widen_scale(const BlockFormat& format, std::uint16_t stored);
/// Narrows scales to f16, leaving `scales` as they are stored.
void store_scales(std::span<float> scales, std::array<std::uint16_t, BlockTile::kBlocks>& out);
/// Gives each value its nearest level.
void choose_codes(const BlockFormat& format, std::span<const float> values, BlockTile& tile);
void expand_codes(const BlockFormat& format, const BlockTile& tile, std::span<float> values);

void encode_blocks(const BlockFormat& format, const EncodeInput& input, std::byte* out);
void decode_blocks(const BlockFormat& format, const std::byte* in, std::span<float> out);

extern const BlockFormat kQ4_0, kQ4_1, kQ5_0, kQ5_1, kQ8_0;
extern const BlockFormat kQ2_K, kQ3_K, kQ4_K, kQ5_K, kQ6_K;
extern const BlockFormat kIq1S, kIq1M, kIq2Xxs, kIq2Xs, kIq2S, kIq3Xxs, kIq3S, kIq4Nl, kIq4Xs;
extern const BlockFormat kQ1_0, kQ2_0, kTq1_0, kTq2_0, kGgufMxfp4;

}  // namespace bitlathe
