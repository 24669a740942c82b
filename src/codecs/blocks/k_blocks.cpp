// The K types: blocks of 256 values, whose groups' scales are small multiples of one f16 scale.
#include "codecs/blocks/bit_fields.h"

namespace bitlathe {
namespace {

using enum Trial::From;

/// 2-bit levels; 16 groups with a 4-bit multiplier each for scale and offset.
struct Q2Block {
  using Codes = BitField<0, 2, 32>;

  Bytes<16> multipliers;
  Bytes<64> codes;
  Half scale;
  Half offset;

  static Q2Block from(const BlockTile& tile, std::size_t index) {
    Q2Block block{biased<16>(tile.scale_multiplier, index, 0),
                  Codes::pack(biased<256>(tile.codes, index, 0)), tile.scale[index],
                  tile.offset[index]};
    const auto offsets = biased<16>(tile.offset_multiplier, index, 0);
    for (std::size_t i = 0; i < 16; ++i)
      block.multipliers[i] |= static_cast<std::uint8_t>(offsets[i] << 4);
    return block;
  }

  void to(BlockTile& tile, std::size_t index) const {
    Bytes<256> all = {};
    Codes::unpack(codes, all);
    store_unbiased(all, 0, index, tile.codes);
    for (std::size_t i = 0; i < 16; ++i) {
      tile.scale_multiplier[16 * index + i] = static_cast<std::int8_t>(multipliers[i] & 15);
      tile.offset_multiplier[16 * index + i] = static_cast<std::int8_t>(multipliers[i] >> 4);
    }
    tile.scale[index] = scale;
    tile.offset[index] = offset;
  }
};

/// Levels -4..3; 16 groups with multipliers -32..31.
struct Q3Block {
  using HighCodes = BitField<2, 1, 32>;
  using LowCodes = BitField<0, 2, 32>;
  using LowMultipliers = BitField<0, 4, 8>;
  using HighMultipliers = BitField<4, 2, 4>;

  Bytes<32> high_codes;
  Bytes<64> low_codes;
  Bytes<8> low_multipliers;
  Bytes<4> high_multipliers;
  Half scale;

  static Q3Block from(const BlockTile& tile, std::size_t index) {
    const auto codes = biased<256>(tile.codes, index, 4);
    const auto multipliers = biased<16>(tile.scale_multiplier, index, 32);
    return {HighCodes::pack(codes), LowCodes::pack(codes), LowMultipliers::pack(multipliers),
            HighMultipliers::pack(multipliers), tile.scale[index]};
  }

  void to(BlockTile& tile, std::size_t index) const {
    Bytes<256> codes = {};
    HighCodes::unpack(high_codes, codes);
    LowCodes::unpack(low_codes, codes);
    store_unbiased(codes, 4, index, tile.codes);
    Bytes<16> multipliers = {};
    LowMultipliers::unpack(low_multipliers, multipliers);
    HighMultipliers::unpack(high_multipliers, multipliers);
    store_unbiased(multipliers, 32, index, tile.scale_multiplier);
    tile.scale[index] = scale;
  }
};

/// How Q4_K and Q5_K begin: 8 groups with a 6-bit multiplier each for scale and offset. The first
/// four pairs lie in the low bits of `first_*`. The last four have their low halves in `last`, and
/// their top two bits above the first four.
struct SixBitScales {
  Half scale;
  Half offset;
  Bytes<4> first_scales;
  Bytes<4> first_offsets;
  Bytes<4> last;

  static SixBitScales from(const BlockTile& tile, std::size_t index) {
    const auto scales = biased<8>(tile.scale_multiplier, index, 0);
    const auto offsets = biased<8>(tile.offset_multiplier, index, 0);
    SixBitScales head{tile.scale[index], tile.offset[index], {}, {}, {}};
    for (std::size_t i = 0; i < 4; ++i) {
      head.first_scales[i] = static_cast<std::uint8_t>(scales[i] | scales[i + 4] >> 4 << 6);
      head.first_offsets[i] = static_cast<std::uint8_t>(offsets[i] | offsets[i + 4] >> 4 << 6);
      head.last[i] = static_cast<std::uint8_t>((scales[i + 4] & 15) | offsets[i + 4] << 4);
    }
    return head;
  }

  void to(BlockTile& tile, std::size_t index) const {
    Bytes<8> scales;
    Bytes<8> offsets;
    for (std::size_t i = 0; i < 4; ++i) {
      scales[i] = first_scales[i] & 63;
      offsets[i] = first_offsets[i] & 63;
      scales[i + 4] = static_cast<std::uint8_t>((last[i] & 15) | first_scales[i] >> 6 << 4);
      offsets[i + 4] = static_cast<std::uint8_t>(last[i] >> 4 | first_offsets[i] >> 6 << 4);
    }
    store_unbiased(scales, 0, index, tile.scale_multiplier);
    store_unbiased(offsets, 0, index, tile.offset_multiplier);
    tile.scale[index] = scale;
    tile.offset[index] = offset;
  }
};

using Nibbles = BitField<0, 4, 32>;

struct Q4Block {
  SixBitScales scales;
  Bytes<128> nibbles;

  static Q4Block from(const BlockTile& tile, std::size_t index) {
    return {SixBitScales::from(tile, index), Nibbles::pack(biased<256>(tile.codes, index, 0))};
  }

  void to(BlockTile& tile, std::size_t index) const {
    Bytes<256> codes = {};
    Nibbles::unpack(nibbles, codes);
    store_unbiased(codes, 0, index, tile.codes);
    scales.to(tile, index);
  }
};

struct Q5Block {
  using FifthBits = BitField<4, 1, 32>;

  SixBitScales scales;
  Bytes<32> fifth_bits;
  Bytes<128> nibbles;

  static Q5Block from(const BlockTile& tile, std::size_t index) {
    const auto codes = biased<256>(tile.codes, index, 0);
    return {SixBitScales::from(tile, index), FifthBits::pack(codes), Nibbles::pack(codes)};
  }

  void to(BlockTile& tile, std::size_t index) const {
    Bytes<256> codes = {};
    FifthBits::unpack(fifth_bits, codes);
    Nibbles::unpack(nibbles, codes);
    store_unbiased(codes, 0, index, tile.codes);
    scales.to(tile, index);
  }
};

/// Levels -32..31; 16 groups with a signed byte each.
struct Q6Block {
  using LowCodes = BitField<0, 4, 64>;
  using HighCodes = BitField<4, 2, 32>;

  Bytes<128> low_codes;
  Bytes<64> high_codes;
  Bytes<16> multipliers;
  Half scale;

  static Q6Block from(const BlockTile& tile, std::size_t index) {
    const auto codes = biased<256>(tile.codes, index, 32);
    return {LowCodes::pack(codes), HighCodes::pack(codes),
            biased<16>(tile.scale_multiplier, index, 0), tile.scale[index]};
  }

  void to(BlockTile& tile, std::size_t index) const {
    Bytes<256> codes = {};
    LowCodes::unpack(low_codes, codes);
    HighCodes::unpack(high_codes, codes);
    store_unbiased(codes, 32, index, tile.codes);
    store_unbiased(multipliers, 0, index, tile.scale_multiplier);
    tile.scale[index] = scale;
  }
};

static_assert(sizeof(Q2Block) == 84 && sizeof(Q3Block) == 110 && sizeof(Q4Block) == 144);
static_assert(sizeof(Q5Block) == 176 && sizeof(Q6Block) == 210);

/// With a base, levels and multipliers start at 0; without, they are signed.
template <class Block>
constexpr BlockFormat k_format(Levels levels, int level_bits, std::size_t group_values,
                               int multiplier_bits, std::span<const Trial> trials) {
  const auto lowest = [&](int bits) { return levels == Levels::Affine ? 0 : -(1 << (bits - 1)); };
  return {.block_values = 256,
          .block_bytes = sizeof(Block),
          .group_values = group_values,
          .levels = levels,
          .lowest_level = lowest(level_bits),
          .highest_level = lowest(level_bits) + (1 << level_bits) - 1,
          .lowest_multiplier = lowest(multiplier_bits),
          .highest_multiplier = lowest(multiplier_bits) + (1 << multiplier_bits) - 1,
          .trials = trials,
          .pack = pack_blocks<Block>,
          .unpack = unpack_blocks<Block>};
}

constexpr Trial kQ2_KTrials[] = {{Range, 3.5F, 0},      {Range, 3.25F, -0.4F}, {Range, 2.5F, -0.2F},
                                 {Range, 3.75F, -0.4F}, {Multipliers, 0, 0},   {Multipliers, 0, -1},
                                 {Multipliers, 0, 1},   {Multipliers, 2, 1}};
constexpr Trial kQ3_KTrials[] = {{Range, 4.2F},    {Range, 5},     {Range, 3.8F}, {Range, -3.2F},
                                 {Multipliers, 0}, {Range, -3.8F}, {Range, 4.4F}};
constexpr Trial kQ4_KTrials[] = {{Range, 15, 0},       {Range, 15.4F, 0},     {Range, 15, -0.3F},
                                 {Range, 13.4F, 0.9F}, {Range, 15.8F, -0.6F}, {Range, 13.8F, 0.3F},
                                 {Range, 15, 0.3F},    {Range, 14.2F, 0.9F},  {Multipliers, 0, 0},
                                 {Multipliers, 0, -1}, {Multipliers, -1, 0}};
constexpr Trial kQ5_KTrials[] = {{Range, 30.2F, 0},    {Range, 29, 0},       {Range, 31, 0},
                                 {Multipliers, 0, 0},  {Multipliers, 0, -1}, {Multipliers, -1, 0},
                                 {Multipliers, 2, 0},  {Multipliers, 1, 2},  {Multipliers, 2, 1},
                                 {Multipliers, 2, -1}, {Multipliers, -1, -1}};
constexpr Trial kQ6_KTrials[] = {{Range, 30}, {Range, -29},     {Range, 28}, {Range, -26},
                                 {Range, 31}, {Multipliers, 0}, {Range, 32}, {Range, -27}};

}  // namespace

constinit const BlockFormat kQ2_K = k_format<Q2Block>(Levels::Affine, 2, 16, 4, kQ2_KTrials);
constinit const BlockFormat kQ3_K = k_format<Q3Block>(Levels::Symmetric, 3, 16, 6, kQ3_KTrials);
constinit const BlockFormat kQ4_K = k_format<Q4Block>(Levels::Affine, 4, 32, 6, kQ4_KTrials);
constinit const BlockFormat kQ5_K = k_format<Q5Block>(Levels::Affine, 5, 32, 6, kQ5_KTrials);
constinit const BlockFormat kQ6_K = k_format<Q6Block>(Levels::Symmetric, 6, 16, 8, kQ6_KTrials);

}  // namespace bitlathe
