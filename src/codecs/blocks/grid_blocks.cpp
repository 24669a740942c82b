// IQ2_S, IQ3_XXS and IQ3_S: blocks of 256 values on a Grid. Each group has a 4-bit number n, and
// its multiplier is 2n + 1.
#include "codecs/blocks/bit_fields.h"
#include "codecs/blocks/grid.h"

namespace bitlathe {
namespace {

using enum Trial::From;
using Nibbles = BitField<0, 4, 1>;

/// A block's values as the formats see them: indices of points, and a byte of signs for each eight.
template <std::size_t kGroups, std::size_t kPoints>
struct GridParts {
  Bytes<kGroups> numbers = {};
  Bytes<kPoints> low_indices = {};
  Bytes<kPoints> high_indices = {};
  Bytes<32> signs = {};

  static GridParts from(const Grid& grid, const BlockTile& tile, std::size_t block) {
    GridParts parts;
    const std::int8_t* levels = &tile.codes[256 * block];
    for (std::size_t i = 0; i < kGroups; ++i)
      parts.numbers[i] = static_cast<std::uint8_t>(tile.scale_multiplier[kGroups * block + i] / 2);
    for (std::size_t i = 0; i < kPoints; ++i) {
      const unsigned index = grid.index_of(levels + i * grid.dimensions);
      parts.low_indices[i] = static_cast<std::uint8_t>(index);
      parts.high_indices[i] = static_cast<std::uint8_t>(index >> 8);
    }
    for (std::size_t i = 0; i < 256; ++i)
      parts.signs[i / 8] |= static_cast<std::uint8_t>(int{levels[i] < 0} << i % 8);
    return parts;
  }

  void to(const Grid& grid, BlockTile& tile, std::size_t block) const {
    for (std::size_t i = 0; i < kGroups; ++i)
      tile.scale_multiplier[kGroups * block + i] = static_cast<std::int8_t>(2 * numbers[i] + 1);
    for (std::size_t i = 0; i < kPoints; ++i) {
      const std::size_t first = i * grid.dimensions;
      grid.write_levels(low_indices[i] | high_indices[i] << 8, signs[first / 8] >> first % 8,
                        &tile.codes[256 * block + first]);
    }
  }
};

/// IQ3_S: 8 groups, and 64 indices of 9 bits.
struct Iq3SBlock {
  using Parts = GridParts<8, 64>;
  using HighIndices = BitField<0, 1, 1>;

  Half scale;
  Bytes<64> low_indices;
  Bytes<8> high_indices;
  Bytes<32> signs;
  Bytes<4> numbers;

  static Iq3SBlock from(const BlockTile& tile, std::size_t index) {
    const Parts parts = Parts::from(iq3_s_grid(), tile, index);
    return {tile.scale[index], parts.low_indices, HighIndices::pack(parts.high_indices),
            parts.signs, Nibbles::pack(parts.numbers)};
  }

  void to(BlockTile& tile, std::size_t index) const {
    Parts parts{.low_indices = low_indices, .signs = signs};
    HighIndices::unpack(high_indices, parts.high_indices);
    Nibbles::unpack(numbers, parts.numbers);
    parts.to(iq3_s_grid(), tile, index);
    tile.scale[index] = scale;
  }
};

/// IQ2_S: 16 groups, and 32 indices of 10 bits.
struct Iq2SBlock {
  using Parts = GridParts<16, 32>;
  using HighIndices = BitField<0, 2, 1>;

  Half scale;
  Bytes<32> low_indices;
  Bytes<32> signs;
  Bytes<8> high_indices;
  Bytes<8> numbers;

  static Iq2SBlock from(const BlockTile& tile, std::size_t index) {
    const Parts parts = Parts::from(iq2_s_grid(), tile, index);
    return {tile.scale[index], parts.low_indices, parts.signs,
            HighIndices::pack(parts.high_indices), Nibbles::pack(parts.numbers)};
  }

  void to(BlockTile& tile, std::size_t index) const {
    Parts parts{.low_indices = low_indices, .signs = signs};
    HighIndices::unpack(high_indices, parts.high_indices);
    Nibbles::unpack(numbers, parts.numbers);
    parts.to(iq2_s_grid(), tile, index);
    tile.scale[index] = scale;
  }
};

/// IQ3_XXS: 64 indices of 8 bits, and a 32-bit word for each of 8 groups. The word has four times
/// seven signs, each eighth sign making their number even, and then the group's number.
struct Iq3XxsBlock {
  using Parts = GridParts<8, 64>;

  Half scale;
  Bytes<64> indices;
  std::array<Bytes<4>, 8> words;

  static Iq3XxsBlock from(const BlockTile& tile, std::size_t index) {
    const Parts parts = Parts::from(iq3_xxs_grid(), tile, index);
    Iq3XxsBlock block{tile.scale[index], parts.low_indices, {}};
    for (std::size_t group = 0; group < 8; ++group) {
      std::uint32_t word = std::uint32_t{parts.numbers[group]} << 28;
      for (std::size_t i = 0; i < 4; ++i) word |= (parts.signs[4 * group + i] & 127U) << 7 * i;
      block.words[group] = std::bit_cast<Bytes<4>>(word);
    }
    return block;
  }

  void to(BlockTile& tile, std::size_t index) const {
    Parts parts{.low_indices = indices};
    for (std::size_t group = 0; group < 8; ++group) {
      const auto word = std::bit_cast<std::uint32_t>(words[group]);
      parts.numbers[group] = static_cast<std::uint8_t>(word >> 28);
      for (std::size_t i = 0; i < 4; ++i) {
        const unsigned seven = word >> 7 * i & 127U;
        parts.signs[4 * group + i] =
            static_cast<std::uint8_t>(seven | (std::popcount(seven) & 1) << 7);
      }
    }
    parts.to(iq3_xxs_grid(), tile, index);
    tile.scale[index] = scale;
  }
};

static_assert(sizeof(Iq2SBlock) == 82 && sizeof(Iq3XxsBlock) == 98 && sizeof(Iq3SBlock) == 110);

template <class Block>
constexpr BlockFormat grid_format(const Grid& (*grid)(), std::size_t group_values,
                                  int highest_level, float multiplier_unit,
                                  std::span<const Trial> trials) {
  return {.block_values = 256,
          .block_bytes = sizeof(Block),
          .group_values = group_values,
          .levels = Levels::Grid,
          .lowest_level = -highest_level,
          .highest_level = highest_level,
          .lowest_multiplier = 1,
          .highest_multiplier = 31,
          .multiplier_unit = multiplier_unit,
          .grid = grid,
          .trials = trials,
          .pack = pack_blocks<Block>,
          .unpack = unpack_blocks<Block>};
}

// These only place the block's scale. The groups are then searched by thorough_trials. The last
// range is for equal values, of which the larger magnitudes have no point.
constexpr Trial kIq2STrials[] = {{Range, 43}, {Best}};
constexpr Trial kIq3XxsTrials[] = {{Range, 61}, {Best}, {Range, 28}};
constexpr Trial kIq3STrials[] = {{Range, 15}, {Best}, {Range, 1}};

}  // namespace

constinit const BlockFormat kIq2S = grid_format<Iq2SBlock>(iq2_s_grid, 16, 43, 0.125F, kIq2STrials);
constinit const BlockFormat kIq3Xxs =
    grid_format<Iq3XxsBlock>(iq3_xxs_grid, 32, 62, 0.25F, kIq3XxsTrials);
constinit const BlockFormat kIq3S = grid_format<Iq3SBlock>(iq3_s_grid, 32, 15, 1, kIq3STrials);

}  // namespace bitlathe
