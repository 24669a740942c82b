// Blocks of 32 values with one f16 scale: Q4_0, Q5_0 and Q8_0, and with an f16 offset as well: Q4_1
// and Q5_1.
#include "codecs/blocks/bit_fields.h"

namespace bitlathe {
namespace {

using enum Trial::From;
using Nibbles = BitField<0, 4, 16>;

// Fifth bits lie in the order of their values.
Bytes<4> pack_fifth_bits(const Bytes<32>& codes) {
  Bytes<4> bits;
#pragma GCC unroll 4
  for (std::size_t i = 0; i < 4; ++i) bits[i] = gather_bits<4>(&codes[8 * i]);
  return bits;
}

Bytes<32> unpack_fifth_bits(const Bytes<4>& bits) {
  using Words = std::uint64_t __attribute__((vector_size(16)));
  Bytes<32> codes;
  for (std::size_t i = 0; i < 4; i += 2) {
    const Words repeated = {bits[i] * 0x0101010101010101U, bits[i + 1] * 0x0101010101010101U};
    const Words sixteen =
        ((repeated & 0x8040201008040201) + 0x7F7F7F7F7F7F7F7F) >> 3 & 0x1010101010101010;
    std::memcpy(&codes[8 * i], &sixteen, 16);
  }
  return codes;
}

struct Absent {};

template <int kBits, bool kHasOffset>
struct SmallBlock {
  static constexpr int kBias = kHasOffset ? 0 : 1 << (kBits - 1);

  Half scale;
  [[no_unique_address]] std::conditional_t<kHasOffset, Half, Absent> offset;
  [[no_unique_address]] std::conditional_t<kBits == 5, Bytes<4>, Absent> fifth_bits;
  Bytes<16> nibbles;

  static SmallBlock from(const BlockTile& tile, std::size_t index) {
    const auto codes = biased<32>(tile.codes, index, kBias);
    SmallBlock block;
    block.scale = tile.scale[index];
    if constexpr (kHasOffset) block.offset = tile.offset[index];
    if constexpr (kBits == 5) block.fifth_bits = pack_fifth_bits(codes);
    block.nibbles = Nibbles::pack(codes);
    return block;
  }

  void to(BlockTile& tile, std::size_t index) const {
    Bytes<32> codes = {};
    if constexpr (kBits == 5) codes = unpack_fifth_bits(fifth_bits);
    Nibbles::unpack(nibbles, codes);
    store_unbiased(codes, kBias, index, tile.codes);
    tile.scale[index] = scale;
    if constexpr (kHasOffset) tile.offset[index] = offset;
  }
};

struct ByteBlock {
  Half scale;
  Bytes<32> codes;

  static ByteBlock from(const BlockTile& tile, std::size_t index) {
    return {tile.scale[index], biased<32>(tile.codes, index, 0)};
  }

  void to(BlockTile& tile, std::size_t index) const {
    tile.scale[index] = scale;
    store_unbiased(codes, 0, index, tile.codes);
  }
};

static_assert(sizeof(SmallBlock<4, false>) == 18 && sizeof(SmallBlock<4, true>) == 20);
static_assert(sizeof(SmallBlock<5, false>) == 22 && sizeof(SmallBlock<5, true>) == 24);
static_assert(sizeof(ByteBlock) == 34);

template <int kBits, bool kHasOffset>
constexpr BlockFormat small_format(std::span<const Trial> trials,
                                   std::span<const Trial> weighted_trials) {
  using Block = SmallBlock<kBits, kHasOffset>;
  return {.block_values = 32,
          .block_bytes = sizeof(Block),
          .group_values = 32,
          .levels = kHasOffset ? Levels::Affine : Levels::Symmetric,
          .lowest_level = -Block::kBias,
          .highest_level = (1 << kBits) - 1 - Block::kBias,
          .trials = trials,
          .weighted_trials = weighted_trials,
          .pack = pack_blocks<Block>,
          .unpack = unpack_blocks<Block>};
}

constexpr Trial kQ4_0Trials[] = {{Range, 7.2F}, {Range, 8.4F}, {Range, 8}};
constexpr Trial kQ4_0WeightedTrials[] = {{Range, 8.8F}, {Range, 8},    {Range, 6},    {Range, 9.2F},
                                         {Range, 8.4F}, {Range, 7.6F}, {Range, 7.2F}, {Range, -8},
                                         {Range, 6.8F}, {Best}};
constexpr Trial kQ5_0Trials[] = {{Range, 16.5F}, {Range, 16}, {Range, -14}, {Range, 15}};
constexpr Trial kQ5_0WeightedTrials[] = {{Range, 14},     {Range, 16.25F}, {Range, -13},
                                         {Range, 15.75F}, {Range, 17},     {Range, 12},
                                         {Range, -14.5F}, {Range, 15.25F}};
constexpr Trial kQ4_1Trials[] = {{Range, 15}};
constexpr Trial kQ4_1WeightedTrials[] = {{Range, 15.4F, 0},     {Range, 15.4F, -0.3F},
                                         {Range, 15.4F, -0.6F}, {Range, 13.4F, 0.9F},
                                         {Range, 14.6F, 0.3F},  {Range, 13.8F, 0.3F},
                                         {Range, 15.8F, 0},     {Range, 14.2F, -0.3F},
                                         {Range, 14.2F, 0.9F},  {Best}};
constexpr Trial kQ5_1Trials[] = {{Range, 29, 0}, {Range, 31, 0}, {Range, 30.2F, 0.9F}, {Best}};
constexpr Trial kQ5_1WeightedTrials[] = {{Range, 29, 0},        {Range, 31, 0},
                                         {Range, 31, 0.3F},     {Range, 31, -0.3F},
                                         {Range, 28.6F, -0.3F}, {Range, 29.8F, 0.9F},
                                         {Range, 29.8F, 0.3F},  {Range, 31.8F, -0.6F},
                                         {Range, 30.2F, 0.9F},  {Best}};

}  // namespace

constinit const BlockFormat kQ4_0 = small_format<4, false>(kQ4_0Trials, kQ4_0WeightedTrials);
constinit const BlockFormat kQ4_1 = small_format<4, true>(kQ4_1Trials, kQ4_1WeightedTrials);
constinit const BlockFormat kQ5_0 = small_format<5, false>(kQ5_0Trials, kQ5_0WeightedTrials);
constinit const BlockFormat kQ5_1 = small_format<5, true>(kQ5_1Trials, kQ5_1WeightedTrials);

// Level -128 is never written: llama.cpp's products take the magnitude of a byte.
constinit const BlockFormat kQ8_0 = {.block_values = 32,
                                     .block_bytes = sizeof(ByteBlock),
                                     .group_values = 32,
                                     .levels = Levels::Symmetric,
                                     .lowest_level = -127,
                                     .highest_level = 127,
                                     .pack = pack_blocks<ByteBlock>,
                                     .unpack = unpack_blocks<ByteBlock>};

}  // namespace bitlathe
