// Types for models that were trained on their levels. A whole block has one step.
#include <algorithm>

#include "codecs/blocks/bit_fields.h"

namespace bitlathe {
namespace {

using enum Trial::From;

/// Blocks of more than 32 values are groups of 32 whose multipliers are all 1.
template <std::size_t kValues>
void store_step(Half scale, std::size_t block, BlockTile& tile) {
  tile.scale[block] = scale;
  std::fill_n(&tile.scale_multiplier[block * kValues / 32], kValues / 32, 1);
}

/// Q1_0: 128 bits, lowest first. A set bit is level 1, and a clear one -1.
struct SignBlock {
  Half scale;
  Bytes<16> bits;

  static SignBlock from(const BlockTile& tile, std::size_t index) {
    SignBlock block{tile.scale[index], {}};
    for (std::size_t i = 0; i < 16; ++i)
      block.bits[i] = static_cast<std::uint8_t>(~gather_bits<7>(&tile.codes[128 * index + 8 * i]));
    return block;
  }

  void to(BlockTile& tile, std::size_t index) const {
    std::array<std::uint64_t, 16> twos;
    for (std::size_t i = 0; i < 16; ++i) twos[i] = 2 * spread_bits(bits[i]);
    store_unbiased(std::bit_cast<Bytes<128>>(twos), 1, index, tile.codes);
    store_step<128>(scale, index, tile);
  }
};

/// Q2_0: 64 numbers of two bits, lowest first, each 1 above its level.
struct TwoBitBlock {
  Half scale;
  Bytes<16> pairs;

  // A multiplication moves four numbers between a byte each and one byte for all.
  static TwoBitBlock from(const BlockTile& tile, std::size_t index) {
    const auto fours =
        std::bit_cast<std::array<std::uint32_t, 16>>(biased<64>(tile.codes, index, 1));
    TwoBitBlock block{tile.scale[index], {}};
    for (std::size_t i = 0; i < 16; ++i)
      block.pairs[i] = static_cast<std::uint8_t>(fours[i] * 0x01041040U >> 24);
    return block;
  }

  void to(BlockTile& tile, std::size_t index) const {
    std::array<std::uint32_t, 16> fours;
    for (std::size_t i = 0; i < 16; ++i)
      fours[i] = ((pairs[i] & 0x33U) * 0x1001U | (pairs[i] & 0xCCU) * 0x40040U) & 0x03030303U;
    store_unbiased(std::bit_cast<Bytes<64>>(fours), 1, index, tile.codes);
    store_step<64>(scale, index, tile);
  }
};

/// TQ2_0: 256 numbers of two bits, each 1 above its level.
struct Tq2Block {
  using Pairs = BitField<0, 2, 32>;

  Bytes<64> pairs;
  Half scale;

  static Tq2Block from(const BlockTile& tile, std::size_t index) {
    return {Pairs::pack(biased<256>(tile.codes, index, 1)), tile.scale[index]};
  }

  void to(BlockTile& tile, std::size_t index) const {
    Bytes<256> numbers = {};
    Pairs::unpack(pairs, numbers);
    store_unbiased(numbers, 1, index, tile.codes);
    store_step<256>(scale, index, tile);
  }
};

/// kRun bytes, each a fraction of 256 whose first kDigits digits in base 3 are numbers that lie
/// kRun apart.
template <std::size_t kRun, std::size_t kDigits>
struct Fractions {
  Bytes<kRun> bytes;

  static Fractions from(const std::uint8_t* numbers) {
    Fractions run;
    for (std::size_t i = 0; i < kRun; ++i) {
      unsigned whole = 0;
      for (std::size_t digit = 0; digit < 5; ++digit)
        whole = 3 * whole + (digit < kDigits ? numbers[digit * kRun + i] : 0);
      // Rounded up, as digits are read by rounding down.
      run.bytes[i] = static_cast<std::uint8_t>(static_cast<std::uint16_t>(256 * whole + 242) / 243);
    }
    return run;
  }

  void to(std::uint8_t* numbers) const {
    Bytes<kRun> rest = bytes;
    for (std::size_t digit = 0; digit < kDigits; ++digit) {
      for (std::size_t i = 0; i < kRun; ++i) {
        numbers[digit * kRun + i] = static_cast<std::uint8_t>(3 * rest[i] >> 8);
        rest[i] = static_cast<std::uint8_t>(3 * rest[i]);
      }
    }
  }
};

/// TQ1_0: 256 digits in base 3, each 1 above its level.
struct Tq1Block {
  Fractions<32, 5> first;
  Fractions<16, 5> second;
  Fractions<4, 4> third;
  Half scale;

  static Tq1Block from(const BlockTile& tile, std::size_t index) {
    const auto numbers = biased<256>(tile.codes, index, 1);
    return {decltype(first)::from(numbers.data()), decltype(second)::from(&numbers[160]),
            decltype(third)::from(&numbers[240]), tile.scale[index]};
  }

  void to(BlockTile& tile, std::size_t index) const {
    Bytes<256> numbers;
    first.to(numbers.data());
    second.to(&numbers[160]);
    third.to(&numbers[240]);
    store_unbiased(numbers, 1, index, tile.codes);
    store_step<256>(scale, index, tile);
  }
};

/// MXFP4: the scale's exponent, and 32 E2M1 numbers, each half of its level.
struct Fp4Block {
  using Nibbles = BitField<0, 4, 16>;
  static constexpr std::array<std::int8_t, 16> kLevels = {0, 1,  2,  3,  4,  6,  8,  12,
                                                          0, -1, -2, -3, -4, -6, -8, -12};

  std::uint8_t exponent;
  Bytes<16> nibbles;

  static Fp4Block from(const BlockTile& tile, std::size_t index) {
    Bytes<32> numbers;
    for (std::size_t i = 0; i < 32; ++i) {
      const std::int8_t level = tile.codes[32 * index + i];
      const auto size = static_cast<std::uint8_t>(level < 0 ? -level : level);
      numbers[i] =
          static_cast<std::uint8_t>(std::min({size + 0, size / 2 + 2, 7}) | (level & 128) >> 4);
    }
    return {static_cast<std::uint8_t>(tile.scale[index]), Nibbles::pack(numbers)};
  }

  void to(BlockTile& tile, std::size_t index) const {
    Bytes<32> numbers = {};
    Nibbles::unpack(nibbles, numbers);
    for (std::size_t i = 0; i < 32; ++i) tile.codes[32 * index + i] = kLevels[numbers[i]];
    tile.scale[index] = exponent;
  }
};

static_assert(sizeof(SignBlock) == 18 && sizeof(TwoBitBlock) == 18 && sizeof(Fp4Block) == 17);
static_assert(sizeof(Tq1Block) == 54 && sizeof(Tq2Block) == 66);

template <class Block>
constexpr BlockFormat single_step_format(std::size_t values, Levels levels, int lowest, int highest,
                                         std::span<const Trial> trials) {
  return {.block_values = values,
          .block_bytes = sizeof(Block),
          .group_values = 32,
          .levels = levels,
          .lowest_level = lowest,
          .highest_level = highest,
          .lowest_multiplier = 1,
          .highest_multiplier = 1,
          .trials = trials,
          .pack = pack_blocks<Block>,
          .unpack = unpack_blocks<Block>};
}

// A range of 1 is for weights that are ternary already.
constexpr Trial kSignTrials[] = {{Range, 1}};
constexpr Trial kTernaryTrials[] = {{Range, 1}, {Range, 2}, {Range, 3}, {Best}, {Best}};
constexpr Trial kTwoBitTrials[] = {{Range, 1}, {Range, -2}, {Range, -2.7F}, {Range, 2.4F}, {Best}};
// The two powers of two that put the largest magnitude near levels 8 to 16, and 4 to 8.
constexpr Trial kFp4Trials[] = {{Range, 10.5F}, {Range, 5.25F}};

}  // namespace

using enum Levels;
constinit const BlockFormat kQ1_0 = single_step_format<SignBlock>(128, Sign, -1, 1, kSignTrials);
constinit const BlockFormat kQ2_0 =
    single_step_format<TwoBitBlock>(64, Symmetric, -1, 2, kTwoBitTrials);
constinit const BlockFormat kTq1_0 =
    single_step_format<Tq1Block>(256, Symmetric, -1, 1, kTernaryTrials);
constinit const BlockFormat kTq2_0 =
    single_step_format<Tq2Block>(256, Symmetric, -1, 1, kTernaryTrials);
constinit const BlockFormat kGgufMxfp4 = single_step_format<Fp4Block>(32, Fp4, -12, 12, kFp4Trials);

}  // namespace bitlathe
