// IQ4_NL and IQ4_XS: 4-bit indices into kTableLevels, which are closer together near zero.
#include "codecs/blocks/bit_fields.h"

namespace bitlathe {
namespace {

using enum Trial::From;
using Nibbles = BitField<0, 4, 16>;

struct NlBlock {
  Half scale;
  Bytes<16> nibbles;

  static NlBlock from(const BlockTile& tile, std::size_t index) {
    return {tile.scale[index], Nibbles::pack(biased<32>(tile.codes, index, 0))};
  }

  void to(BlockTile& tile, std::size_t index) const {
    Bytes<32> codes = {};
    Nibbles::unpack(nibbles, codes);
    store_unbiased(codes, 0, index, tile.codes);
    tile.scale[index] = scale;
  }
};

/// 8 groups with multipliers -32..31.
struct XsBlock {
  using HighMultipliers = BitField<4, 2, 1>;
  using LowMultipliers = BitField<0, 4, 1>;

  Half scale;
  Bytes<2> high_multipliers;
  Bytes<4> low_multipliers;
  Bytes<128> nibbles;

  static XsBlock from(const BlockTile& tile, std::size_t index) {
    const auto multipliers = biased<8>(tile.scale_multiplier, index, 32);
    return {tile.scale[index], HighMultipliers::pack(multipliers),
            LowMultipliers::pack(multipliers), Nibbles::pack(biased<256>(tile.codes, index, 0))};
  }

  void to(BlockTile& tile, std::size_t index) const {
    Bytes<256> codes = {};
    Nibbles::unpack(nibbles, codes);
    store_unbiased(codes, 0, index, tile.codes);
    Bytes<8> multipliers = {};
    HighMultipliers::unpack(high_multipliers, multipliers);
    LowMultipliers::unpack(low_multipliers, multipliers);
    store_unbiased(multipliers, 32, index, tile.scale_multiplier);
    tile.scale[index] = scale;
  }
};

static_assert(sizeof(NlBlock) == 18 && sizeof(XsBlock) == 136);

constexpr Trial kIq4NlTrials[] = {{Range, 109},  {Range, 127},  {Range, 136},  {Range, 121},
                                  {Range, -109}, {Range, -124}, {Range, -91},  {Range, 100},
                                  {Range, 85},   {Range, 142},  {Range, -115}, {Best}};
constexpr Trial kIq4XsTrials[] = {{Range, 127}, {Range, 109},     {Range, -106}, {Range, -91},
                                  {Range, 85},  {Range, 142},     {Range, -115}, {Multipliers, 0},
                                  {Range, 136}, {Range, 121},     {Range, -127}, {Range, 100},
                                  {Range, 130}, {Multipliers, -1}};

}  // namespace

constinit const BlockFormat kIq4Nl = {.block_values = 32,
                                      .block_bytes = sizeof(NlBlock),
                                      .group_values = 32,
                                      .levels = Levels::Table,
                                      .lowest_level = kTableLevels.front(),
                                      .highest_level = kTableLevels.back(),
                                      .trials = kIq4NlTrials,
                                      .pack = pack_blocks<NlBlock>,
                                      .unpack = unpack_blocks<NlBlock>};

constinit const BlockFormat kIq4Xs = {.block_values = 256,
                                      .block_bytes = sizeof(XsBlock),
                                      .group_values = 32,
                                      .levels = Levels::Table,
                                      .lowest_level = kTableLevels.front(),
                                      .highest_level = kTableLevels.back(),
                                      .lowest_multiplier = -32,
                                      .highest_multiplier = 31,
                                      .trials = kIq4XsTrials,
                                      .pack = pack_blocks<XsBlock>,
                                      .unpack = unpack_blocks<XsBlock>};

}  // namespace bitlathe
