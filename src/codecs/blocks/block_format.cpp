#include "codecs/blocks/block_format.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "codecs/floats.h"

namespace bitlathe {
namespace {

void widen(const std::array<std::uint16_t, BlockTile::kBlocks>& halves, std::span<float> out) {
  decode_f16(reinterpret_cast<const std::byte*>(halves.data()), out);
}

/// out[group] = factor * halves[block] * multipliers[group]
template <std::size_t kGroupsPerBlock>
void multiply_out(const std::array<std::uint16_t, BlockTile::kBlocks>& halves, float factor,
                  const std::int8_t* __restrict multipliers, std::size_t blocks,
                  float* __restrict out) {
  std::array<float, BlockTile::kBlocks> wide;
  widen(halves, std::span(wide).first(blocks));
  for (std::size_t block = 0; block < blocks; ++block) {
    for (std::size_t i = block * kGroupsPerBlock; i < (block + 1) * kGroupsPerBlock; ++i) {
      out[i] = factor * wide[block] * static_cast<float>(multipliers[i]);
    }
  }
}

}  // namespace

std::uint16_t narrow_scale(const BlockFormat& format, float scale) {
  if (format.levels == Levels::Fp4) {
    const auto bits = std::bit_cast<std::uint32_t>(std::max(scale, kSmallestFp4Scale));
    return static_cast<std::uint16_t>(((bits + (1U << 22)) >> 23) + 1);
  }
  scale = std::clamp(scale, -kLargestF16, kLargestF16);
  std::uint16_t half = 0;
  encode_f16({{&scale, 1}}, reinterpret_cast<std::byte*>(&half));
  return half;
}

float widen_scale(const BlockFormat& format, std::uint16_t stored) {
  if (format.levels == Levels::Fp4) {
    if (stored == 255) return NAN;
    // The first two are subnormal.
    return std::bit_cast<float>(stored < 2 ? 1U << (21 + stored) : (stored - 1U) << 23);
  }
  float scale = 0;
  decode_f16(reinterpret_cast<const std::byte*>(&stored), {&scale, 1});
  return scale;
}

// Among f16's subnormals, rounding down could clip much of a block, so nearly half their spacing is
// added first.
void store_scales(std::span<float> scales, std::array<std::uint16_t, BlockTile::kBlocks>& out) {
  for (float& scale : scales) {
    scale = std::copysign(std::min(std::abs(scale) + 0.49F * 0x1p-24F, kLargestF16), scale);
  }
  encode_f16({scales}, reinterpret_cast<std::byte*>(out.data()));
  decode_f16(reinterpret_cast<const std::byte*>(out.data()), scales);
}

void resolve_scales(const BlockFormat& format, std::size_t blocks, BlockTile& tile) {
  const bool has_base = format.levels == Levels::Affine;
  // Adding -0 changes nothing, not even the sign of a zero.
  if (!has_base) tile.base.fill(-0.0F);
  if (format.levels == Levels::Fp4) {
    for (std::size_t i = 0; i < blocks; ++i) tile.step[i] = widen_scale(format, tile.scale[i]);
    return;
  }
  const std::size_t groups = format.groups_per_block();
  if (groups == 1) {
    widen(tile.scale, std::span(tile.step).first(blocks));
    if (has_base) widen(tile.offset, std::span(tile.base).first(blocks));
    return;
  }
  const auto multiply = groups == 16  ? multiply_out<16>
                        : groups == 8 ? multiply_out<8>
                        : groups == 4 ? multiply_out<4>
                                      : multiply_out<2>;
  multiply(tile.scale, format.multiplier_unit, tile.scale_multiplier.data(), blocks,
           tile.step.data());
  if (has_base) multiply(tile.offset, -1, tile.offset_multiplier.data(), blocks, tile.base.data());
}

void encode_blocks(const BlockFormat& format, const EncodeInput& input, std::byte* out) {
  alignas(64) BlockTile tile;
  for (std::size_t first = 0; first < input.values.size(); first += BlockTile::kValues) {
    const auto values =
        input.values.subspan(first, std::min(BlockTile::kValues, input.values.size() - first));
    const std::size_t column = input.importance.empty() ? 0 : first % input.importance.size();
    const std::size_t blocks = values.size() / format.block_values;
    if (format.levels == Levels::Grid) {
      search_grid(format, values, {input.importance, column}, GridGoal::Everything, tile);
    } else {
      choose_scales(format, values, {input.importance, column}, tile);
      choose_codes(format, values, tile);
    }
    format.pack(tile, blocks, out);
    out += blocks * format.block_bytes;
  }
}

void decode_blocks(const BlockFormat& format, const std::byte* in, std::span<float> out) {
  alignas(64) BlockTile tile;
  for (std::size_t first = 0; first < out.size(); first += BlockTile::kValues) {
    const auto values = out.subspan(first, std::min(BlockTile::kValues, out.size() - first));
    const std::size_t blocks = values.size() / format.block_values;
    format.unpack(in, blocks, tile);
    resolve_scales(format, blocks, tile);
    expand_codes(format, tile, values);
    in += blocks * format.block_bytes;
  }
}

}  // namespace bitlathe
