// The IQ1, IQ2 and IQ3 types: blocks of 256 values on a Grid. Each group has a number n of 3 or 4
// bits, and its multiplier is 2n + 1.
#include "codecs/blocks/bit_fields.h"
#include "codecs/blocks/grid.h"

namespace bitlathe {
namespace {

using enum Trial::From;
using Nibbles = BitField<0, 4, 1>;

/// A block's values as the formats see them: indices of points, and the signs of each eight.
template <const Grid& (*kGrid)(), std::size_t kGroups, std::size_t kPoints>
struct GridParts {
  Bytes<kGroups> numbers = {};
  std::array<std::uint16_t, kPoints> indices = {};
  Bytes<32> signs = {};

  static GridParts from(const BlockTile& tile, std::size_t block) {
    GridParts parts;
    for (std::size_t i = 0; i < kGroups; ++i)
      parts.numbers[i] = static_cast<std::uint8_t>(tile.scale_multiplier[kGroups * block + i] / 2);
    kGrid().split(&tile.codes[256 * block], parts.indices.data(), parts.signs);
    return parts;
  }

  void to(std::uint16_t scale, BlockTile& tile, std::size_t block) const {
    tile.scale[block] = scale;
    for (std::size_t i = 0; i < kGroups; ++i)
      tile.scale_multiplier[kGroups * block + i] = static_cast<std::int8_t>(2 * numbers[i] + 1);
    kGrid().join(indices.data(), signs, &tile.codes[256 * block]);
  }

  /// Eight bits of each index, from bit `first` on.
  [[nodiscard]] Bytes<kPoints> index_bytes(int first) const {
    Bytes<kPoints> bytes;
    for (std::size_t i = 0; i < kPoints; ++i)
      bytes[i] = static_cast<std::uint8_t>(indices[i] >> first);
    return bytes;
  }
  void add_index_bytes(const Bytes<kPoints>& bytes, int first) {
    for (std::size_t i = 0; i < kPoints; ++i)
      indices[i] |= static_cast<std::uint16_t>(bytes[i] << first);
  }

  /// Seven signs are stored, and the eighth makes their number even.
  void set_seven_signs(std::size_t eight, unsigned bits) {
    const unsigned seven = bits & 127U;
    signs[eight] = static_cast<std::uint8_t>(seven | __builtin_parity(seven) << 7);
  }

  /// 32 bits for a group of 32: four times seven signs, and then the group's number.
  [[nodiscard]] Bytes<4> sign_word(std::size_t group) const {
    std::uint32_t word = std::uint32_t{numbers[group]} << 28;
    for (std::size_t i = 0; i < 4; ++i) word |= (signs[4 * group + i] & 127U) << 7 * i;
    return std::bit_cast<Bytes<4>>(word);
  }
  void set_sign_word(std::size_t group, const Bytes<4>& bytes) {
    const auto word = std::bit_cast<std::uint32_t>(bytes);
    numbers[group] = static_cast<std::uint8_t>(word >> 28);
    for (std::size_t i = 0; i < 4; ++i) set_seven_signs(4 * group + i, word >> 7 * i);
  }
};

/// IQ1_S: 32 indices of 11 bits. Each of 8 groups has 16 bits: the high 3 of its four indices, its
/// number, and the sign of its shift.
struct Iq1SBlock {
  using Parts = GridParts<iq1_grid, 8, 32>;

  Half scale;
  Bytes<32> low_indices;
  std::array<Half, 8> words;

  static Iq1SBlock from(const BlockTile& tile, std::size_t index) {
    const Parts parts = Parts::from(tile, index);
    Iq1SBlock block{tile.scale[index], parts.index_bytes(0), {}};
    for (std::size_t group = 0; group < 8; ++group) {
      int word = parts.numbers[group] << 12 | parts.signs[4 * group] << 15;
      for (std::size_t i = 0; i < 4; ++i) word |= parts.indices[4 * group + i] >> 8 << 3 * i;
      block.words[group] = static_cast<std::uint16_t>(word);
    }
    return block;
  }

  void to(BlockTile& tile, std::size_t index) const {
    Parts parts;
    for (std::size_t i = 0; i < 32; ++i) {
      const std::uint16_t word = words[i / 4];
      parts.indices[i] = static_cast<std::uint16_t>((word >> 3 * (i % 4) & 7) << 8);
      parts.numbers[i / 4] = word >> 12 & 7;
      parts.signs[i] = word >> 15;
    }
    parts.add_index_bytes(low_indices, 0);
    parts.to(scale, tile, index);
  }
};

/// IQ1_M: 32 indices of 11 bits, whose high 3 share a nibble with the sign of their shift. Each of
/// four words has the numbers of four groups, and then a nibble of the scale, the lowest first.
struct Iq1MBlock {
  using Parts = GridParts<iq1_grid, 16, 32>;

  Bytes<32> low_indices;
  Bytes<16> nibbles;
  std::array<Half, 4> words;

  static Iq1MBlock from(const BlockTile& tile, std::size_t index) {
    const Parts parts = Parts::from(tile, index);
    Bytes<32> high = parts.index_bytes(8);
    for (std::size_t i = 0; i < 32; ++i) high[i] |= static_cast<std::uint8_t>(parts.signs[i] << 3);
    Iq1MBlock block{parts.index_bytes(0), Nibbles::pack(high), {}};
    for (std::size_t quarter = 0; quarter < 4; ++quarter) {
      int word = (tile.scale[index] >> 4 * quarter & 15) << 12;
      for (std::size_t i = 0; i < 4; ++i) word |= parts.numbers[4 * quarter + i] << 3 * i;
      block.words[quarter] = static_cast<std::uint16_t>(word);
    }
    return block;
  }

  void to(BlockTile& tile, std::size_t index) const {
    Parts parts;
    Bytes<32> high = {};
    Nibbles::unpack(nibbles, high);
    for (std::size_t i = 0; i < 32; ++i) {
      parts.indices[i] = static_cast<std::uint16_t>((high[i] & 7) << 8 | low_indices[i]);
      parts.signs[i] = high[i] >> 3;
    }
    int scale = 0;
    for (std::size_t quarter = 0; quarter < 4; ++quarter) {
      scale |= words[quarter] >> 12 << 4 * quarter;
      for (std::size_t i = 0; i < 4; ++i)
        parts.numbers[4 * quarter + i] = words[quarter] >> 3 * i & 7;
    }
    parts.to(static_cast<std::uint16_t>(scale), tile, index);
  }
};

/// IQ2_XXS: 8 groups, each with four indices of 8 bits and a word of signs.
struct Iq2XxsBlock {
  using Parts = GridParts<iq2_xxs_grid, 8, 32>;
  struct Group {
    Bytes<4> indices;
    Bytes<4> word;
  };

  Half scale;
  std::array<Group, 8> groups;

  static Iq2XxsBlock from(const BlockTile& tile, std::size_t index) {
    const Parts parts = Parts::from(tile, index);
    const auto indices = std::bit_cast<std::array<Bytes<4>, 8>>(parts.index_bytes(0));
    Iq2XxsBlock block{tile.scale[index], {}};
    for (std::size_t i = 0; i < 8; ++i) block.groups[i] = {indices[i], parts.sign_word(i)};
    return block;
  }

  void to(BlockTile& tile, std::size_t index) const {
    Parts parts;
    for (std::size_t i = 0; i < 32; ++i) parts.indices[i] = groups[i / 4].indices[i % 4];
    for (std::size_t i = 0; i < 8; ++i) parts.set_sign_word(i, groups[i].word);
    parts.to(scale, tile, index);
  }
};

/// IQ2_XS: 16 groups, and 32 words of a 9-bit index below seven signs.
struct Iq2XsBlock {
  using Parts = GridParts<iq2_xs_grid, 16, 32>;

  Half scale;
  std::array<Half, 32> words;
  Bytes<8> numbers;

  static Iq2XsBlock from(const BlockTile& tile, std::size_t index) {
    const Parts parts = Parts::from(tile, index);
    Iq2XsBlock block{tile.scale[index], {}, Nibbles::pack(parts.numbers)};
    for (std::size_t i = 0; i < 32; ++i)
      block.words[i] = static_cast<std::uint16_t>(parts.indices[i] | parts.signs[i] << 9);
    return block;
  }

  void to(BlockTile& tile, std::size_t index) const {
    Parts parts;
    for (std::size_t i = 0; i < 32; ++i) {
      parts.indices[i] = words[i] & 511;
      parts.set_seven_signs(i, words[i] >> 9);
    }
    Nibbles::unpack(numbers, parts.numbers);
    parts.to(scale, tile, index);
  }
};

/// IQ2_S: 16 groups, and 32 indices of 10 bits.
struct Iq2SBlock {
  using Parts = GridParts<iq2_s_grid, 16, 32>;
  using HighIndices = BitField<0, 2, 1>;

  Half scale;
  Bytes<32> low_indices;
  Bytes<32> signs;
  Bytes<8> high_indices;
  Bytes<8> numbers;

  static Iq2SBlock from(const BlockTile& tile, std::size_t index) {
    const Parts parts = Parts::from(tile, index);
    return {tile.scale[index], parts.index_bytes(0), parts.signs,
            HighIndices::pack(parts.index_bytes(8)), Nibbles::pack(parts.numbers)};
  }

  void to(BlockTile& tile, std::size_t index) const {
    Parts parts{.signs = signs};
    Bytes<32> high = {};
    HighIndices::unpack(high_indices, high);
    parts.add_index_bytes(low_indices, 0);
    parts.add_index_bytes(high, 8);
    Nibbles::unpack(numbers, parts.numbers);
    parts.to(scale, tile, index);
  }
};

/// IQ3_XXS: 64 indices of 8 bits, and a word of signs for each of 8 groups.
struct Iq3XxsBlock {
  using Parts = GridParts<iq3_xxs_grid, 8, 64>;

  Half scale;
  Bytes<64> indices;
  std::array<Bytes<4>, 8> words;

  static Iq3XxsBlock from(const BlockTile& tile, std::size_t index) {
    const Parts parts = Parts::from(tile, index);
    Iq3XxsBlock block{tile.scale[index], parts.index_bytes(0), {}};
    for (std::size_t i = 0; i < 8; ++i) block.words[i] = parts.sign_word(i);
    return block;
  }

  void to(BlockTile& tile, std::size_t index) const {
    Parts parts;
    parts.add_index_bytes(indices, 0);
    for (std::size_t i = 0; i < 8; ++i) parts.set_sign_word(i, words[i]);
    parts.to(scale, tile, index);
  }
};

/// IQ3_S: 8 groups, and 64 indices of 9 bits.
struct Iq3SBlock {
  using Parts = GridParts<iq3_s_grid, 8, 64>;

  Half scale;
  Bytes<64> low_indices;
  Bytes<8> high_indices;
  Bytes<32> signs;
  Bytes<4> numbers;

  static Iq3SBlock from(const BlockTile& tile, std::size_t index) {
    const Parts parts = Parts::from(tile, index);
    Iq3SBlock block{
        tile.scale[index], parts.index_bytes(0), {}, parts.signs, Nibbles::pack(parts.numbers)};
    const Bytes<64> high = parts.index_bytes(8);
    for (std::size_t i = 0; i < 8; ++i) block.high_indices[i] = gather_bits<0>(&high[8 * i]);
    return block;
  }

  void to(BlockTile& tile, std::size_t index) const {
    Parts parts{.signs = signs};
    std::array<std::uint64_t, 8> high;
    for (std::size_t i = 0; i < 8; ++i) high[i] = spread_bits(high_indices[i]);
    parts.add_index_bytes(low_indices, 0);
    parts.add_index_bytes(std::bit_cast<Bytes<64>>(high), 8);
    Nibbles::unpack(numbers, parts.numbers);
    parts.to(scale, tile, index);
  }
};

static_assert(sizeof(Iq1SBlock) == 50 && sizeof(Iq1MBlock) == 56);
static_assert(sizeof(Iq2XxsBlock) == 66 && sizeof(Iq2XsBlock) == 74 && sizeof(Iq2SBlock) == 82);
static_assert(sizeof(Iq3XxsBlock) == 98 && sizeof(Iq3SBlock) == 110);

template <class Block>
constexpr BlockFormat grid_format(const Grid& (*grid)(), std::size_t group_values,
                                  int highest_level, float multiplier_unit,
                                  std::span<const Trial> trials, std::size_t shift_values = 0) {
  return {.block_values = 256,
          .block_bytes = sizeof(Block),
          .group_values = group_values,
          .levels = Levels::Grid,
          .lowest_level = -highest_level,
          .highest_level = highest_level,
          .lowest_multiplier = 1,
          .highest_multiplier = shift_values != 0 ? 15 : 31,
          .multiplier_unit = multiplier_unit,
          .grid = grid,
          .shift_values = shift_values,
          .trials = trials,
          .pack = pack_blocks<Block>,
          .unpack = unpack_blocks<Block>};
}

// A range of 8, 28 or 1 is for equal values, of which the larger levels have no point.
constexpr Trial kIq1STrials[] = {{Range, 11.2F, 0.25F, 4}, {Multipliers, 0, 0, 12}};
constexpr Trial kIq1MTrials[] = {{Range, 9.9F, 0.25F, 4}, {Multipliers, 0, 0, 12}};
constexpr Trial kIq2XxsTrials[] = {
    {Range, 32.7F, 0.25F, 8}, {Range, 8, 0, 4}, {Multipliers, 0, 0, 20}};
constexpr Trial kIq2XsTrials[] = {{Range, 38.6F, 0.5F, 4},
                                  {Range, 47.2F, 0.5F, 4},
                                  {Multipliers, -1, 0, 12},
                                  {Multipliers, 1, 0, 12}};
constexpr Trial kIq2STrials[] = {{Range, 40, 0.5F, 4}, {Multipliers, 0, 0, 16}};
constexpr Trial kIq3XxsTrials[] = {{Range, 42.7F, 0.5F, 4},
                                   {Range, 52.1F, 0.5F, 4},
                                   {Range, 28, 0, 4},
                                   {Multipliers, -1, 0, 8},
                                   {Multipliers, 1, 0, 8}};
constexpr Trial kIq3STrials[] = {
    {Range, 14, 1, 4}, {Range, 17.1F, 1, 4}, {Range, 1, 0, 4}, {Multipliers, 0, 0, 12}};

}  // namespace

constinit const BlockFormat kIq1S =
    grid_format<Iq1SBlock>(iq1_grid, 32, 9, 0.125F, kIq1STrials, 32);
constinit const BlockFormat kIq1M = grid_format<Iq1MBlock>(iq1_grid, 16, 9, 0.125F, kIq1MTrials, 8);
constinit const BlockFormat kIq2Xxs =
    grid_format<Iq2XxsBlock>(iq2_xxs_grid, 32, 43, 0.125F, kIq2XxsTrials);
constinit const BlockFormat kIq2Xs =
    grid_format<Iq2XsBlock>(iq2_xs_grid, 16, 43, 0.125F, kIq2XsTrials);
constinit const BlockFormat kIq2S = grid_format<Iq2SBlock>(iq2_s_grid, 16, 43, 0.125F, kIq2STrials);
constinit const BlockFormat kIq3Xxs =
    grid_format<Iq3XxsBlock>(iq3_xxs_grid, 32, 62, 0.25F, kIq3XxsTrials);
constinit const BlockFormat kIq3S = grid_format<Iq3SBlock>(iq3_s_grid, 32, 15, 1, kIq3STrials);

}  // namespace bitlathe
