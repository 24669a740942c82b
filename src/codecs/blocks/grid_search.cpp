// The search for the IQ1, IQ2 and IQ3 types, with one group in each lane.
//
// At step s, a point with levels q has the weighted error s² Σ w q² - 2 s Σ w x q, plus a constant.
// The two sums do not depend on s. So a trial takes them once, in fixed point, for each point near
// the values' cell, and then judges the point at three steps for little more than the cost of one.
// The first trials leave the steps free, and place each block's scale. The rest try whole
// multipliers.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "codecs/blocks/block_format.h"
#include "core/sizes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codecs/blocks/grid_search.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "codecs/blocks/grid-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {
namespace {

using hn::Add, hn::Div, hn::IfThenElse, hn::Mul, hn::Sub;

/// As many groups as there are lanes, and the best rounding of each so far.
template <std::size_t kGroupValues, std::size_t kDimensions>
class GridBatch {
 public:
  HWY_INLINE GridBatch() {}  // As for LevelSums.

  /// `importance` is null if all columns count the same.
  void load(const Grid& grid, const GroupStarts& values, const GroupStarts* importance) {
    VF x[kGroupValues];
    VF weights[kGroupValues];
    transpose_groups(values, x);
    if (importance != nullptr) {
      transpose_groups(*importance, weights);
    } else {
      for (VF& weight : weights) weight = splat(1);
    }
    batch_.measure(x, 0);
    batch_.template weigh<true>(x, weights);

    const DI di;
    const VS ones = hn::Set(DS(), 1);
    VI weight_sum = hn::Zero(di);
    VI squares = hn::Zero(di);
    for (std::size_t i = 0; i < kGroupValues / 2; ++i) {
      const auto& pair = batch_.pairs[i];
      weight_sum = Add(weight_sum, hn::WidenMulPairwiseAdd(di, pair.weight, ones));
      squares = Add(squares, hn::WidenMulPairwiseAdd(di, pair.weighted_position, pair.position));
      // Either may have been rounded to zero.
      const VS negative = hn::BroadcastSignBit(hn::Or(pair.position, pair.weighted_position));
      signs_[i] = grid.signs == Grid::Signs::Shift ? ones : hn::Or(negative, ones);
    }
    weight_sum_ = hn::ConvertTo(DF(), weight_sum);
    root_mean_square_ =
        hn::Sqrt(Div(hn::ConvertTo(DF(), squares), Mul(weight_sum_, splat(Batch::kPositionOne))));
    if (grid.signs == Grid::Signs::Even) {
      for (std::size_t pair = 0; pair < kGroupValues / 2; pair += 4) make_signs_even(pair);
    }
    for (std::size_t i = 0; i < kGroupValues / 2; ++i) {
      auto& pair = batch_.pairs[i];
      pair.position = Mul(pair.position, signs_[i]);
      pair.weighted_position = Mul(pair.weighted_position, signs_[i]);
    }
    error_ = hn::Inf(DF());
    slope_ = free_slope_ = spacing_ = squares_ = hn::Zero(DF());
    for (VI& point : points_) point = hn::Zero(di);
  }

  /// From now on, steps are odd multiples of `spacing`.
  void fix(VF spacing) {
    // A group that is this far below its block gets the smallest levels in any case.
    spacing_ = hn::Min(Mul(spacing, batch_.inverse_unit), splat(1e4F));
    free_slope_ = slope_;
    error_ = hn::Inf(DF());
  }

  void attempt(const BlockFormat& format, const Grid& grid, const Trial& trial) {
    const bool fixed = trial.from == Trial::From::Multipliers;
    const VF per_spacing = inverse_step(spacing_);
    const auto storable = [&](VF slope, float moved) HWY_ATTR {
      const VF number = Add(Mul(Mul(slope, per_spacing), splat(0.5F)), splat(moved - 0.5F));
      const VF inside = hn::Round(hn::Clamp(
          number, hn::Zero(DF()), splat(static_cast<float>(format.highest_multiplier - 1) / 2)));
      return Mul(Add(Add(inside, inside), splat(1)), spacing_);
    };
    const VF size = Add(root_mean_square_, Mul(Sub(splat(1), root_mean_square_), splat(trial.b)));
    const VF centre = trial.from == Trial::From::Range ? Div(size, splat(trial.a)) : slope_;
    VF slopes[kSteps];
    for (std::size_t s = 0; s < kSteps; ++s) {
      const float side = static_cast<float>(s) - 1;
      slopes[s] = fixed ? storable(free_slope_, trial.a + side)
                        : Mul(centre, splat(1 + kFreeStepGap * side));
    }

    for (const Shifts shifts : shift_choices(format)) {
      VI chosen[kSteps][kPoints];
      choose_points(grid, shifts, trial.points, slopes, chosen);
      const GridPoints table(grid);
      HWY_UNROLL(1)
      for (const auto& points : chosen) {
        VF qq = hn::Zero(DF());
        VF uq = hn::Zero(DF());
        HWY_UNROLL(1)
        for (std::size_t p = 0; p < kPoints; ++p) {
          const LevelSums sums = sums_of(table, p, points[p]);
          qq = Add(qq, sums.qq);
          uq = Add(uq, sums.uq);
        }
        // No level is zero, and no weight.
        const VF fitted = Div(hn::Max(uq, hn::Zero(DF())), qq);
        const VF slope = fixed ? storable(fitted, 0) : fitted;
        const VF error = Mul(slope, Sub(Mul(slope, qq), Add(uq, uq)));
        const auto better = hn::Lt(error, error_);
        error_ = IfThenElse(better, error, error_);
        slope_ = IfThenElse(better, slope, slope_);
        squares_ = IfThenElse(better, qq, squares_);
        for (std::size_t p = 0; p < kPoints; ++p)
          points_[p] = IfThenElse(hn::RebindMask(DI(), better), points[p], points_[p]);
      }
    }
  }

  [[nodiscard]] VF step() const { return Mul(slope_, batch_.unit); }
  /// The weighted mean square of the values, and of what they are rounded to.
  [[nodiscard]] VF energy() const {
    const VF size = Mul(root_mean_square_, batch_.unit);
    return Mul(size, size);
  }
  [[nodiscard]] VF rounded_energy() const {
    return Mul(Mul(step(), step()), Div(squares_, weight_sum_));
  }

  /// Writes the groups of all lanes, one after another.
  void store(const Grid& grid, std::int8_t* multipliers, std::int8_t* codes) const {
    const DI di;
    const hn::Rebind<std::int8_t, DF> bytes;
    const VF multiplier = hn::Max(Mul(slope_, inverse_step(spacing_)), splat(1));
    hn::StoreU(hn::DemoteTo(bytes, round_small(multiplier)), bytes, multipliers);
    const GridPoints table(grid);
    const auto two_bytes = [&](std::size_t pair) HWY_ATTR {
      const VI levels = hn::BitCast(
          di, Mul(table.level_pair(points_[pair / kPairs], pair % kPairs), signs_[pair]));
      return hn::Or(hn::And(levels, hn::Set(di, 0xFF)),
                    hn::And(hn::ShiftRight<8>(levels), hn::Set(di, 0xFF00)));
    };
    HWY_UNROLL(1)
    for (std::size_t i = 0; i < kGroupValues; i += 4) {
      HWY_ALIGN std::int32_t fours[kLanes];
      hn::Store(hn::Or(two_bytes(i / 2), hn::ShiftLeft<16>(two_bytes(i / 2 + 1))), di, fours);
      for (std::size_t lane = 0; lane < kLanes; ++lane)
        std::memcpy(codes + lane * kGroupValues + i, &fours[lane], 4);
    }
  }

 private:
  using Batch = GroupBatch<kGroupValues, Levels::Grid>;
  static constexpr std::size_t kPoints = kGroupValues / kDimensions;
  static constexpr std::size_t kPairs = kDimensions / 2;
  static constexpr std::size_t kSteps = 3;
  static constexpr float kFreeStepGap = kDimensions == 4 ? 0.06F : 0.14F;

  /// If eight values have an odd number of negative ones, the one that loses least by it gets the
  /// wrong sign.
  HWY_INLINE void make_signs_even(std::size_t first) {
    const DI di;
    VS parity = hn::Set(DS(), 1);
    // A cost, above the value's place among the eight.
    VI least = hn::Set(di, INT32_MAX);
    for (int i = 0; i < 4; ++i) {
      parity = Mul(parity, signs_[first + i]);
      const VI costs = hn::BitCast(di, hn::Abs(batch_.pairs[first + i].weighted_position));
      const VI low = hn::ShiftLeft<16>(costs);
      const VI high = hn::And(costs, hn::Set(di, 0x7FFF0000));
      least =
          hn::Min(least, hn::Min(Add(low, hn::Set(di, 2 * i)), Add(high, hn::Set(di, 2 * i + 1))));
    }
    parity = Mul(parity, hn::Reverse2(DS(), parity));
    const VS cheapest = hn::DupEven(hn::BitCast(DS(), least));
    for (int i = 0; i < 4; ++i) {
      const VS places = hn::BitCast(DS(), hn::Set(di, 2 * i + ((2 * i + 1) << 16)));
      signs_[first + i] =
          IfThenElse(hn::Eq(cheapest, places), Mul(signs_[first + i], parity), signs_[first + i]);
    }
  }

  [[nodiscard]] HWY_INLINE LevelSums sums_of(const GridPoints& table, std::size_t p,
                                             VI point) const {
    const DI di;
    VI qq = hn::Zero(di);
    VI uq = hn::Zero(di);
    HWY_UNROLL(4)
    for (std::size_t i = 0; i < kPairs; ++i) {
      const auto& pair = batch_.pairs[p * kPairs + i];
      const VS level = table.level_pair(point, i);
      qq = Add(qq, hn::WidenMulPairwiseAdd(di, pair.weight, Mul(level, level)));
      uq = Add(uq, hn::WidenMulPairwiseAdd(di, pair.weighted_position, level));
    }
    return {hn::Zero(DF()), hn::ConvertTo(DF(), qq), hn::ConvertTo(DF(), uq)};
  }

  /// The best of the points near the cells of the middle step, for each of the steps.
  HWY_INLINE void choose_points(const Grid& grid, Shifts shifts, std::size_t count,
                                const VF (&slopes)[kSteps], VI (&chosen)[kSteps][kPoints]) const {
    const DS ds;
    const DI di;
    const GridPoints table(grid);
    // Digits have six bits of fraction until they are rounded.
    const VS to_digit = Batch::both_halves(
        Mul(inverse_step(slopes[1]), splat(64 * 32768 / (Batch::kPositionOne * grid.spacing))),
        32767);
    const auto digits = static_cast<std::int16_t>(grid.digits);
    const VS place_values = hn::BitCast(ds, hn::Set(di, 1 + (digits << 16)));
    VF half_slopes[kSteps];
    for (std::size_t s = 0; s < kSteps; ++s) half_slopes[s] = Mul(slopes[s], splat(0.5F));

    HWY_UNROLL(1)
    for (std::size_t p = 0; p < kPoints; ++p) {
      VF least[kSteps];
      VI best[kSteps];
      for (std::size_t s = 0; s < kSteps; ++s) least[s] = hn::Inf(DF()), best[s] = hn::Zero(di);
      for (const int shift : shifts) {
        const auto start = static_cast<std::int16_t>(
            32 - 64 * (grid.lowest + static_cast<float>(shift)) / grid.spacing);
        VS halves = hn::Zero(ds);
        for (std::size_t i = kPairs; i-- > 0;) {
          const VS exact = hn::MulFixedPoint15(batch_.pairs[p * kPairs + i].position, to_digit);
          const VS digit =
              hn::Clamp(hn::ShiftRight<6>(Add(exact, hn::Set(ds, start))), hn::Zero(ds),
                        hn::Set(ds, static_cast<std::int16_t>(digits - 1)));
          halves = Add(Mul(halves, hn::Set(ds, static_cast<std::int16_t>(digits * digits))), digit);
        }
        const VI cell = hn::WidenMulPairwiseAdd(di, halves, place_values);
        table.for_each_near(cell, shift, count, [&](VI point) HWY_ATTR {
          const LevelSums sums = sums_of(table, p, point);
          HWY_UNROLL(3)
          for (std::size_t s = 0; s < kSteps; ++s) {
            const VF cost = Sub(Mul(half_slopes[s], sums.qq), sums.uq);
            best[s] = IfThenElse(hn::RebindMask(di, hn::Lt(cost, least[s])), point, best[s]);
            least[s] = hn::Min(least[s], cost);
          }
        });
      }
      for (std::size_t s = 0; s < kSteps; ++s) chosen[s][p] = best[s];
    }
  }

  /// Its positions have been multiplied by `signs_`.
  Batch batch_;
  VS signs_[kGroupValues / 2];
  VF weight_sum_;
  // These are in units of the group's largest magnitude, in which a step is called a slope.
  VF root_mean_square_;
  VF spacing_;
  VF free_slope_;
  // The best so far. Its error leaves out the sum of w * u * u.
  VF slope_;
  VF error_;
  VF squares_;
  VI points_[kPoints];
};

using GroupFloats = std::array<float, BlockTile::kGroups>;

/// The scale at which each block's largest step has the highest multiplier. Gives each group the
/// step of multiplier 1.
GroupFloats place_scales(const BlockFormat& format, const GroupFloats& steps, std::size_t blocks,
                         BlockTile& tile) {
  const std::size_t groups = format.groups_per_block();
  const float reach = static_cast<float>(format.highest_multiplier) * format.multiplier_unit;
  std::array<float, BlockTile::kBlocks> scales;
  for (std::size_t block = 0; block < blocks; ++block)
    scales[block] = std::ranges::max(std::span(steps).subspan(block * groups, groups)) / reach;
  store_scales(std::span(scales).first(blocks), tile.scale);
  GroupFloats spacings = {};
  for (std::size_t block = 0; block < blocks; ++block)
    std::fill_n(&spacings[block * groups], groups, scales[block] * format.multiplier_unit);
  return spacings;
}

/// A least-squares fit shrinks its values, by a tenth at one bit, and a model feels that more than
/// noise of the same size. So each block's scale is stretched until the block has its energy back.
void restore_energy(const BlockFormat& format, const GroupFloats& wanted, const GroupFloats& found,
                    std::size_t blocks, BlockTile& tile) {
  const std::size_t groups = format.groups_per_block();
  for (std::size_t block = 0; block < blocks; ++block) {
    float before = 0;
    float after = 0;
    for (std::size_t i = block * groups; i < (block + 1) * groups; ++i)
      before += wanted[i], after += found[i];
    if (after == 0) continue;
    const float stretch = std::min(std::sqrt(before / after), 1.25F);
    tile.scale[block] = narrow_scale(format, stretch * widen_scale(format, tile.scale[block]));
  }
}

template <std::size_t kGroupValues, std::size_t kDimensions>
void search_as(const BlockFormat& format, std::span<const float> values,
               const TileImportance& importance, GridGoal goal, BlockTile& tile) {
  const Grid& grid = format.grid();
  const std::size_t groups = values.size() / kGroupValues;
  const std::size_t blocks = values.size() / format.block_values;
  const auto is_free = [](const Trial& trial) { return trial.from != Trial::From::Multipliers; };
  const auto first_fixed = std::ranges::partition_point(format.trials, is_free);
  GridBatch<kGroupValues, kDimensions> batches[BlockTile::kValues / kGroupValues / kLanes];

  GroupFloats steps = {};
  std::size_t column = importance.first_column;
  for (std::size_t first = 0; first < groups; first += kLanes) {
    auto& batch = batches[first / kLanes];
    const bool weighted = !importance.columns.empty();
    const GroupStarts weights =
        weighted ? next_importance<kGroupValues>(importance.columns, column) : GroupStarts();
    batch.load(grid, group_starts<kGroupValues>(values.data(), first, groups),
               weighted ? &weights : nullptr);
    for (const Trial& trial : std::span(format.trials.begin(), first_fixed))
      batch.attempt(format, grid, trial);
    hn::StoreU(batch.step(), DF(), &steps[first]);
  }
  const GroupFloats spacings = place_scales(format, steps, blocks, tile);
  if (goal == GridGoal::BlockScales) return;

  GroupFloats wanted;
  GroupFloats found;
  for (std::size_t first = 0; first < groups; first += kLanes) {
    auto& batch = batches[first / kLanes];
    batch.fix(hn::LoadU(DF(), &spacings[first]));
    for (const Trial& trial : std::span(first_fixed, format.trials.end()))
      batch.attempt(format, grid, trial);
    batch.store(grid, &tile.scale_multiplier[first], &tile.codes[first * kGroupValues]);
    hn::StoreU(batch.energy(), DF(), &wanted[first]);
    hn::StoreU(batch.rounded_energy(), DF(), &found[first]);
  }
  restore_energy(format, wanted, found, blocks, tile);
}

void search_grid_tile(const BlockFormat& format, std::span<const float> values,
                      const TileImportance& importance, GridGoal goal, BlockTile& tile) {
  const auto search = format.grid().dimensions == 4 ? search_as<32, 4>
                      : format.group_values == 32   ? search_as<32, 8>
                                                    : search_as<16, 8>;
  search(format, values, importance, goal, tile);
}

}  // namespace
}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitlathe {

HWY_EXPORT(search_grid_tile);

void search_grid(const BlockFormat& format, std::span<const float> values,
                 const TileImportance& importance, GridGoal goal, BlockTile& tile) {
  HWY_DYNAMIC_DISPATCH(search_grid_tile)(format, values, importance, goal, tile);
}

}  // namespace bitlathe
#endif
