#include "codecs/blocks/trained_levels.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace bitlathe {
namespace {

// bf16 moves a value by up to 2^-8 of itself, and the step is taken from such a value.
constexpr float kTolerance = 0x1p-7F;
// Beyond it, the tolerance would let values fit by chance.
constexpr int kLargestLevel = 16;

bool has_level(const BlockFormat& format, int level) {
  const int size = std::abs(level);
  if (level < format.lowest_level || level > format.highest_level) return false;
  if (format.levels == Levels::Fp4) return size <= 4 || size == 6 || size == 8 || size == 12;
  return format.levels != Levels::Sign || level != 0;
}

struct ExactFit {
  std::uint16_t scale = 0;
  double error = 0;
  std::array<std::int8_t, 256> levels = {};
};

std::optional<ExactFit> fit_with_step(const BlockFormat& format, std::span<const float> values,
                                      float step) {
  ExactFit fit;
  double products = 0;
  double squares = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const float exact = values[i] / step;
    const int level = static_cast<int>(exact + std::copysign(0.5F, exact));
    if (!has_level(format, level) ||
        std::abs(exact - static_cast<float>(level)) > kTolerance * std::abs(exact))
      return std::nullopt;
    fit.levels[i] = static_cast<std::int8_t>(level);
    products += double{values[i]} * level;
    squares += level * level;
  }
  fit.scale = narrow_scale(format, static_cast<float>(products / squares));
  const double stored = widen_scale(format, fit.scale);
  if (std::abs(stored - step) > kTolerance * std::abs(step)) return std::nullopt;
  for (std::size_t i = 0; i < values.size(); ++i)
    fit.error += std::pow(values[i] - stored * fit.levels[i], 2);
  return fit;
}

/// Tries the largest magnitude on each level in turn.
std::optional<ExactFit> fit_block(const BlockFormat& format, std::span<const float> values) {
  const float largest =
      std::abs(std::ranges::max(values, {}, [](float value) { return std::abs(value); }));
  if (!(largest > 1e-30F && largest < 1e30F)) return std::nullopt;
  const int most = std::min(kLargestLevel, std::max(format.highest_level, -format.lowest_level));
  std::optional<ExactFit> best;
  for (int level = 1; level <= most; ++level) {
    // A negative step mirrors levels that reach further on one side.
    for (const int signed_level : {level, -level}) {
      const auto fit = fit_with_step(format, values, largest / static_cast<float>(signed_level));
      if (fit && (!best || fit->error < best->error)) best = fit;
      if (fit && fit->error == 0) return best;
      if (fit) break;
    }
  }
  return best;
}

bool is_zero(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return value == 0; });
}

}  // namespace

bool lies_on_levels(const BlockFormat& format, std::span<const float> values) {
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) return false;
  for (std::size_t first = 0; first < values.size(); first += format.block_values) {
    const std::span<const float> block = values.subspan(first, format.block_values);
    if (!is_zero(block) && !fit_block(format, block)) return false;
  }
  return true;
}

void encode_trained_levels(const BlockFormat& format, std::span<const float> values,
                           std::byte* out) {
  alignas(64) BlockTile tile;
  for (std::size_t block = 0; block < values.size() / format.block_values; ++block) {
    const auto fit =
        fit_block(format, values.subspan(block * format.block_values, format.block_values));
    if (!fit) continue;
    tile.scale[0] = fit->scale;
    std::ranges::copy(fit->levels, tile.codes.begin());
    format.pack(tile, 1, out + block * format.block_bytes);
  }
}

}  // namespace bitlathe
