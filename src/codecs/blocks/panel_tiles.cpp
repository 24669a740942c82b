// Between the thorough search's panels and tiles.
#include <algorithm>
#include <cmath>
#include <iterator>
#include <map>
#include <vector>

#include "codecs/blocks/panel_search.h"

namespace bitlathe {
namespace {

using enum Trial::From;

/// Steps around that of the format's first trial.
std::vector<Trial> grid_trials(const BlockFormat& format) {
  // Above three bits, a point has only four values.
  const bool is_fine = 8 * format.block_bytes > 3 * format.block_values;
  const std::size_t points = is_fine ? 12 : 24;
  const Trial& usual = format.trials.front();
  std::vector<Trial> trials;
  for (const float factor : is_fine ? std::vector{0.87F, 0.94F, 1.01F, 1.09F, 1.17F, 1.26F}
                                    : std::vector{0.84F, 1.0F, 1.18F})
    trials.push_back({Range, factor * usual.a, usual.b, points});
  // The one for equal values.
  std::ranges::copy_if(format.trials, std::back_inserter(trials),
                       [](const Trial& trial) { return trial.from == Range && trial.b == 0; });
  trials.insert(trials.end(),
                {{Best, 0, 0, points}, {Multipliers, 1, 0, points}, {Multipliers, -1, 0, points}});
  return trials;
}

std::vector<Trial> make_thorough_trials(const BlockFormat& format) {
  if (format.levels == Levels::Grid) return grid_trials(format);
  if (format.levels == Levels::Fp4) return {format.trials.begin(), format.trials.end()};
  // The block's scale is the only step there is.
  if (format.has_single_step()) return {{Best}};
  std::vector<Trial> trials;
  const auto add_ranges = [&](float first, float last, int count) {
    for (int i = 0; i < count; ++i)
      trials.push_back(
          {Range, std::lerp(first, last, static_cast<float>(i) / static_cast<float>(count - 1))});
  };
  const auto top = static_cast<float>(format.highest_level);
  const auto bottom = static_cast<float>(-format.lowest_level);
  // The finer the levels, the less is gained by giving up some of them for a lucky fit.
  const float slack = 0.55F * std::pow(bottom + top, 0.6F);
  switch (format.levels) {
    case Levels::Symmetric:
      add_ranges(bottom, bottom - slack, 8);
      if (bottom == top) break;
      add_ranges(bottom + 0.25F, bottom + 1, 4);
      add_ranges(-top - 0.6F, -top + slack / 2, 4);
      break;
    case Levels::Affine:
      for (const float low : {0.0F, -0.3F, 0.3F, -0.6F, 0.8F}) {
        for (const float high : {0.0F, -0.3F, 0.3F, -0.6F, 0.8F}) {
          const float scale = std::min(1.0F, top / 4);
          if (low + high < 1) trials.push_back({Range, top - scale * (low + high), scale * low});
        }
      }
      break;
    case Levels::Table:
      add_ranges(bottom, 0.7F * bottom, 8);
      add_ranges(1.04F * bottom, 1.14F * bottom, 3);
      add_ranges(-0.8F * top, -1.15F * top, 7);
      break;
    default:
      break;
  }
  trials.push_back({Best});
  if (format.groups_per_block() == 1) return trials;
  trials.insert(trials.end(), {{Multipliers, 1}, {Multipliers, -1}});
  if (format.levels == Levels::Affine)
    trials.insert(trials.end(), {{Multipliers, 0, 1}, {Multipliers, 0, -1}});
  return trials;
}

}  // namespace

std::span<const Trial> thorough_trials(const BlockFormat& format) {
  static const auto by_format = [] {
    std::map<const BlockFormat*, std::vector<Trial>> all;
    for (const Codec& codec : all_codecs()) {
      if (codec.block_format != nullptr)
        all[codec.block_format] = make_thorough_trials(*codec.block_format);
    }
    return all;
  }();
  return by_format.at(&format);
}

Spacings spacings_of(const BlockFormat& format, const BlockTile& tile, std::size_t block) {
  return {widen_scale(format, tile.scale[block]) * format.multiplier_unit,
          format.levels == Levels::Affine ? -widen_scale(format, tile.offset[block]) : 0};
}

void store_group(const BlockFormat& format, float step, float base, std::size_t group,
                 BlockTile& tile) {
  if (format.groups_per_block() == 1) {
    tile.scale[group] = narrow_scale(format, step);
    tile.offset[group] = narrow_scale(format, base);
    return;
  }
  const auto multiplier = [&](float value, float spacing) {
    return static_cast<std::int8_t>(spacing == 0 ? std::max(format.lowest_multiplier, 0)
                                                 : std::lrint(value / spacing));
  };
  const Spacings spacings = spacings_of(format, tile, group / format.groups_per_block());
  tile.scale_multiplier[group] = multiplier(step, spacings.step);
  tile.offset_multiplier[group] = multiplier(base, spacings.base);
}

}  // namespace bitlathe
