// Between the thorough search's panels and tiles.
#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "codecs/blocks/panel_search.h"
#include "codecs/floats.h"

namespace bitlathe {
namespace {

using enum Trial::From;

float widen(std::uint16_t half) {
  float value = 0;
  decode_f16(reinterpret_cast<const std::byte*>(&half), {&value, 1});
  return value;
}

std::uint16_t narrow(float value) {
  std::uint16_t half = 0;
  encode_f16({{&value, 1}}, reinterpret_cast<std::byte*>(&half));
  return half;
}

std::vector<Trial> make_thorough_trials(const BlockFormat& format) {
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
    case Levels::Grid:
      add_ranges(top, 0.76F * top, 5);
      add_ranges(1.07F * top, 1.21F * top, 3);
      if (format.trials.back().from == Range) trials.push_back(format.trials.back());
      break;
  }
  trials.push_back({Best});
  if (format.groups_per_block() == 1) return trials;
  trials.insert(trials.end(), {{Multipliers, 1}, {Multipliers, -1}});
  if (format.levels == Levels::Affine)
    trials.insert(trials.end(), {{Multipliers, 0, 1}, {Multipliers, 0, -1}});
  return trials;
}

/// Searches a tile's groups as the rows of panels, and calls `take(group, step, codes)` for each.
/// The codes are GroupPanel::kRows apart.
template <class Take>
void search_groups(const BlockFormat& format, std::span<const Trial> trials,
                   std::span<const float> values, const TileImportance& importance,
                   const BlockTile* scaled, Take take) {
  constexpr std::size_t kRows = GroupPanel::kRows;
  using Column = std::array<float, kRows>;
  using Columns = std::array<float, 32 * kRows>;
  const std::size_t size = format.group_values;
  const std::size_t groups = values.size() / size;
  for (std::size_t first = 0; first < groups; first += kRows) {
    Columns transposed;
    Columns gains;
    Column spacings = {};
    for (std::size_t row = 0; row < kRows; ++row) {
      const std::size_t group = std::min(first + row, groups - 1);
      const std::span<const float> x = values.subspan(group * size, size);
      const auto columns =
          importance.columns.empty()
              ? importance.columns
              : importance.columns.subspan(
                    (importance.first_column + group * size) % importance.columns.size(), size);
      const float most = columns.empty() ? 0 : std::ranges::max(columns);
      float floor = 1e-20F;
      for (const float value : x)
        floor += kMagnitudeFloor * std::abs(value) / static_cast<float>(size);
      for (std::size_t j = 0; j < size; ++j) {
        transposed[j * kRows + row] = x[j];
        const float share = most < 1e-30F ? 1 : columns[j] / most + 0x1p-10F;
        gains[j * kRows + row] = std::sqrt(share * (1 + std::abs(x[j]) / floor));
      }
      if (scaled != nullptr)
        spacings[row] = spacings_of(format, *scaled, group / format.groups_per_block()).step;
    }
    Column steps;
    Column bases;
    Columns codes;
    Columns errors;
    search_panel(format, trials,
                 {.values = transposed.data(),
                  .gains = gains.data(),
                  .step_spacings = scaled != nullptr ? spacings.data() : nullptr,
                  .steps = steps.data(),
                  .bases = bases.data(),
                  .codes = codes.data(),
                  .errors = errors.data()});
    for (std::size_t row = 0; row < std::min(kRows, groups - first); ++row)
      take(first + row, steps[row], &codes[row]);
  }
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
  return {widen(tile.scale[block]) * format.multiplier_unit,
          format.levels == Levels::Affine ? -widen(tile.offset[block]) : 0};
}

void store_group(const BlockFormat& format, float step, float base, std::size_t group,
                 BlockTile& tile) {
  if (format.groups_per_block() == 1) {
    tile.scale[group] = narrow(step);
    tile.offset[group] = narrow(base);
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

void choose_grid_scales(const BlockFormat& format, std::span<const float> values,
                        const TileImportance& importance, BlockTile& tile) {
  std::array<float, BlockTile::kBlocks> scales = {};
  const float reach = static_cast<float>(format.highest_multiplier) * format.multiplier_unit;
  search_groups(format, format.trials, values, importance, nullptr,
                [&](std::size_t group, float step, const float*) {
                  float& scale = scales[group / format.groups_per_block()];
                  scale = std::max(scale, step / reach);
                });
  store_scales(std::span(scales).first(values.size() / format.block_values), tile.scale);
}

void choose_grid_codes(const BlockFormat& format, std::span<const float> values,
                       const TileImportance& importance, BlockTile& tile) {
  search_groups(format, thorough_trials(format), values, importance, &tile,
                [&](std::size_t group, float step, const float* codes) {
                  store_group(format, step, 0, group, tile);
                  for (std::size_t j = 0; j < format.group_values; ++j) {
                    tile.codes[group * format.group_values + j] =
                        static_cast<std::int8_t>(codes[j * GroupPanel::kRows]);
                  }
                });
}

}  // namespace bitlathe
