// The vector kernels of the block encoders, each against a plain reference in doubles.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "codecs/blocks/block_format.h"
#include "support.h"

namespace bitlathe::testing {
namespace {

using Values = std::span<const float>;

std::vector<int> levels_of(const BlockFormat& format) {
  if (format.levels == Levels::Table) return {kTableLevels.begin(), kTableLevels.end()};
  if (format.levels == Levels::Sign) return {-1, 1};
  if (format.levels == Levels::Fp4) return {-12, -8, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 8, 12};
  std::vector<int> levels(format.highest_level - format.lowest_level + 1);
  std::iota(levels.begin(), levels.end(), format.lowest_level);
  return levels;
}

struct Fit {
  double step = 0;
  double base = 0;
};

/// One group, and the search on it as block_format.h describes it.
class ReferenceGroup {
 public:
  ReferenceGroup(const BlockFormat& format, Values x, Values importance)
      : format_(format), levels_(levels_of(format)), x_(x) {
    double mean = 0;
    for (const float value : x) mean += std::abs(value) / static_cast<double>(x.size());
    for (std::size_t i = 0; i < x.size(); ++i)
      weights_.push_back(importance[i] *
                         (format.has_single_step() ? 1 : std::abs(x[i]) + kMagnitudeFloor * mean));
  }

  [[nodiscard]] double nearest_level(double value, const Fit& fit) const {
    const auto miss = [&](int level) { return std::abs(fit.step * level + fit.base - value); };
    return std::ranges::min(levels_, {}, miss);
  }

  [[nodiscard]] double error(const Fit& fit) const {
    double sum = 0;
    for (std::size_t i = 0; i < x_.size(); ++i)
      sum += weights_[i] * std::pow(fit.step * nearest_level(x_[i], fit) + fit.base - x_[i], 2);
    return sum;
  }

  /// With step and base left free, as if there were no multipliers.
  [[nodiscard]] Fit search(std::span<const Trial> trials) const {
    const auto [low, high] = std::ranges::minmax(x_);
    const bool has_base = format_.levels == Levels::Affine;
    double range = has_base ? high - low : high > -low ? -high : -low;
    if (format_.levels == Levels::Fp4) range = std::abs(range);
    Fit best{std::abs(range) / format_.highest_level, 0};
    double least = INFINITY;
    for (const Trial& trial : trials) {
      const Fit start =
          trial.from == Trial::From::Range
              ? Fit{storable(range / trial.a), has_base ? low - trial.b * range / trial.a : 0}
              : best;
      const auto [fit, squares] = refit(start, has_base);
      if (squares >= least) continue;
      least = squares;
      best = fit;
    }
    return best;
  }

 private:
  [[nodiscard]] double storable(double step) const {
    return format_.levels == Levels::Fp4 ? std::exp2(std::floor(std::log2(step * 4 / 3))) : step;
  }

  [[nodiscard]] std::pair<Fit, double> refit(const Fit& start, bool has_base) const {
    double w = 0, x = 0, q = 0, qq = 0, xq = 0, xx = 0;
    for (std::size_t i = 0; i < x_.size(); ++i) {
      const double level = nearest_level(x_[i], start);
      w += weights_[i];
      x += weights_[i] * x_[i];
      q += weights_[i] * level;
      qq += weights_[i] * level * level;
      xq += weights_[i] * x_[i] * level;
      xx += weights_[i] * x_[i] * x_[i];
    }
    const double step = has_base ? (w * xq - x * q) / (w * qq - q * q) : storable(xq / qq);
    const double base = has_base ? (x - step * q) / w : 0;
    return {{step, base},
            xx + step * (step * qq - 2 * xq) + base * (base * w + 2 * step * q - 2 * x)};
  }

  const BlockFormat& format_;
  std::vector<int> levels_;
  Values x_;
  std::vector<double> weights_;
};

template <class Check>
void for_each_scalar_format(Check check) {
  for (const Codec& codec : all_codecs()) {
    if (codec.block_format == nullptr || codec.block_format->levels == Levels::Grid) continue;
    SCOPED_TRACE(std::string(codec.name));
    check(*codec.block_format);
  }
}

TEST(BlockSearch, ScalesAreAsGoodAsThoseOfThePlainSearch) {
  const std::vector<float> values = weight_like(BlockTile::kValues, 5);
  std::vector<float> importance = weight_like(BlockTile::kValues, 6, 1);
  for (float& weight : importance) weight = 0.1F + weight * weight;
  for_each_scalar_format([&](const BlockFormat& format) {
    const std::size_t size = format.has_single_step() ? format.block_values : format.group_values;
    const std::size_t stride = size / format.group_values;
    std::vector<ReferenceGroup> groups;
    double expected = 0;
    for (std::size_t first = 0; first < values.size(); first += size) {
      groups.emplace_back(format, Values(values).subspan(first, size),
                          Values(importance).subspan(first, size));
      expected += groups.back().error(groups.back().search(
          format.weighted_trials.empty() ? format.trials : format.weighted_trials));
    }
    on_every_target([&] {
      BlockTile tile;
      choose_scales(format, values, {importance}, tile);
      double found = 0;
      for (std::size_t i = 0; i < groups.size(); ++i)
        found += groups[i].error({tile.step[i * stride], tile.base[i * stride]});
      // Whole multipliers cost a little, and the trials among them can win a little back.
      EXPECT_NEAR(found / expected, 1,
                  size == format.block_values && !format.trials.empty() ? 0.02 : 0.12);
    });
  });
}

TEST(BlockSearch, EveryValueGetsItsNearestLevel) {
  // Wider than the scales were chosen for, so that some are clipped.
  const std::vector<float> values = weight_like(BlockTile::kValues, 7, 0.07F);
  for_each_scalar_format([&](const BlockFormat& format) {
    const ReferenceGroup reference(format, {}, {});
    on_every_target([&] {
      BlockTile tile;
      std::vector<float> restored(values.size());
      choose_scales(format, weight_like(values.size(), 8), {}, tile);
      choose_codes(format, values, tile);
      expand_codes(format, tile, restored);
      for (std::size_t i = 0; i < values.size(); ++i) {
        const Fit fit{tile.step[i / format.group_values], tile.base[i / format.group_values]};
        const double nearest = fit.step * reference.nearest_level(values[i], fit) + fit.base;
        ASSERT_NEAR(std::abs(restored[i] - values[i]), std::abs(nearest - values[i]), 1e-7) << i;
      }
    });
  });
}

}  // namespace
}  // namespace bitlathe::testing
