// choose_scales for the types whose whole block has one step and a handful of levels: Q1_0, Q2_0,
// TQ1_0, TQ2_0 and MXFP4. Errors are weighted by importance alone.
#include <algorithm>
#include <cfloat>
#include <cmath>

#include "codecs/blocks/block_format.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codecs/blocks/single_step_search.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "codecs/blocks/levels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {
namespace {

/// Sixteen running sums, however wide a vector is, so that every target adds in the same order.
class OrderedSum {
 public:
  static constexpr std::size_t kSums = 16;

  HWY_INLINE void add(std::size_t at, VF terms) {
    float* sums = sums_ + at % kSums;
    hn::Store(hn::Add(hn::Load(DF(), sums), terms), DF(), sums);
  }

  [[nodiscard]] HWY_INLINE float total() const {
    std::array<float, 4> quarters;
    for (std::size_t i = 0; i < 4; ++i)
      quarters[i] = (sums_[i] + sums_[i + 4]) + (sums_[i + 8] + sums_[i + 12]);
    return (quarters[0] + quarters[1]) + (quarters[2] + quarters[3]);
  }

 private:
  HWY_ALIGN float sums_[kSums] = {};
};

/// The least and the greatest of some whole vectors, and of zero.
HWY_INLINE std::pair<float, float> extremes(std::span<const float> values) {
  const DF d;
  VF low = hn::Zero(d);
  VF high = hn::Zero(d);
  for (std::size_t i = 0; i < values.size(); i += kLanes) {
    low = hn::Min(low, hn::LoadU(d, &values[i]));
    high = hn::Max(high, hn::LoadU(d, &values[i]));
  }
  return {hn::ReduceMin(d, low) + 0.0F, hn::ReduceMax(d, high) + 0.0F};
}

/// `importance` may be empty.
template <class Rounding>
float best_step(const BlockFormat& format, std::span<const float> values,
                std::span<const float> importance) {
  const DF d;
  const Rounding levels(format);
  const auto [low, high] = extremes(values);
  float range = high > -low ? -high : -low;
  if (format.lowest_level == -format.highest_level) range = std::abs(range);
  const float most = extremes(importance).second;
  const bool weighted = most >= 1e-30F;
  const VF to_share = splat(weighted ? 1 / most : 0);
  const auto storable = [&](float step) {
    return format.levels == Levels::Fp4 ? widen_scale(format, narrow_scale(format, step)) : step;
  };

  float best = 0;
  float least = FLT_MAX;
  for (const Trial& trial : format.trials) {
    const float start = trial.from == Trial::From::Range ? storable(range / trial.a) : best;
    const VF inverse = inverse_step(splat(start));
    OrderedSum squares;
    OrderedSum products;
    for (std::size_t i = 0; i < values.size(); i += kLanes) {
      const VF x = hn::LoadU(d, &values[i]);
      const VF level = Rounding::level_of(levels.nearest_code(hn::Mul(x, inverse)));
      VF weight = splat(1);
      if (weighted)
        weight = hn::Add(hn::Mul(hn::LoadU(d, &importance[i]), to_share), splat(0x1p-10F));
      squares.add(i, hn::Mul(hn::Mul(weight, level), level));
      products.add(i, hn::Mul(hn::Mul(weight, level), x));
    }
    const float qq = squares.total();
    const float xq = products.total();
    const float step = storable(qq > 0 ? xq / qq : 0);
    const float error = step * (step * qq - 2 * xq);
    if (error < least) least = error, best = step;
  }
  return best + 0.0F;
}

void search_single_steps(const BlockFormat& format, std::span<const float> values,
                         const TileImportance& importance, BlockTile& tile) {
  const auto search = format.levels == Levels::Fp4    ? best_step<Fp4Levels>
                      : format.levels == Levels::Sign ? best_step<SignLevels>
                                                      : best_step<UniformLevels>;
  const std::size_t size = format.block_values;
  const std::size_t blocks = values.size() / size;
  const std::span<const float> columns = importance.columns;
  std::array<float, BlockTile::kBlocks> steps;
  for (std::size_t block = 0, column = importance.first_column; block < blocks; ++block) {
    steps[block] = search(format, values.subspan(block * size, size),
                          columns.empty() ? columns : columns.subspan(column, size));
    column = column + size == columns.size() ? 0 : column + size;
  }
  if (format.levels == Levels::Fp4) {
    for (std::size_t block = 0; block < blocks; ++block)
      tile.scale[block] = narrow_scale(format, steps[block]);
  } else {
    store_scales(std::span(steps).first(blocks), tile.scale);
  }
  tile.scale_multiplier.fill(1);
  resolve_scales(format, blocks, tile);
}

}  // namespace
}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitlathe {

HWY_EXPORT(search_single_steps);

void choose_single_steps(const BlockFormat& format, std::span<const float> values,
                         const TileImportance& importance, BlockTile& tile) {
  HWY_DYNAMIC_DISPATCH(search_single_steps)(format, values, importance, tile);
}

}  // namespace bitlathe
#endif
