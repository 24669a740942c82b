// choose_scales: runs a format's trials on every group of a tile.
#include <algorithm>
#include <cfloat>
#include <cmath>

#include "codecs/blocks/block_format.h"
#include "core/sizes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codecs/blocks/scale_search.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "codecs/blocks/group_batch-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {
namespace {

/// A float for each group of a tile.
struct GroupValues {
  HWY_ALIGN float values[BlockTile::kGroups];

  [[nodiscard]] VF batch(std::size_t index) const {
    return hn::Load(DF(), values + index * kLanes);
  }
  void set_batch(std::size_t index, VF batch) { hn::Store(batch, DF(), values + index * kLanes); }
};

/// The whole multiples that a block's scale or offset allows its groups.
class Multiples {
 public:
  /// Spaces them so that each block's value of largest magnitude is `extreme` times the spacing.
  /// Stores `sign` times the spacing.
  void fix(const BlockFormat& format, const GroupValues& wanted, std::size_t blocks, float sign,
           std::array<std::uint16_t, BlockTile::kBlocks>& stored) {
    const hn::CappedTag<float, 8> d;
    const std::size_t groups = format.groups_per_block();
    const auto extreme = static_cast<float>(
        format.lowest_multiplier < 0 ? format.lowest_multiplier : format.highest_multiplier);
    std::array<float, BlockTile::kBlocks> spacings;
    for (std::size_t block = 0; block < blocks; ++block) {
      auto low = hn::Zero(d);
      auto high = hn::Zero(d);
      for (std::size_t i = block * groups; i < (block + 1) * groups; i += hn::Lanes(d)) {
        low = hn::Min(low, hn::Load(d, wanted.values + i));
        high = hn::Max(high, hn::Load(d, wanted.values + i));
      }
      const float lowest = hn::ReduceMin(d, low);
      const float highest = hn::ReduceMax(d, high);
      spacings[block] = sign * (highest > -lowest ? highest : lowest) / extreme + 0.0F;
    }
    store_scales(std::span(spacings).first(blocks), stored);
    for (std::size_t i = 0; i < round_up(blocks * groups, kLanes); i += hn::Lanes(d)) {
      hn::Store(hn::Set(d, i < blocks * groups ? sign * spacings[i / groups] : 0), d,
                spacing_.values + i);
    }
    for (std::size_t batch = 0; batch < divide_up(blocks * groups, kLanes); ++batch) {
      inverse_.set_batch(batch, inverse_step(spacing_.batch(batch)));
    }
    lowest_ = static_cast<float>(format.lowest_multiplier);
    highest_ = static_cast<float>(format.highest_multiplier);
  }

  [[nodiscard]] VF multiplier(std::size_t batch, VF value, float moved = 0) const {
    const VF exact = hn::Add(hn::Mul(value, inverse_.batch(batch)), splat(moved));
    return hn::Round(hn::Clamp(exact, splat(lowest_), splat(highest_)));
  }

  [[nodiscard]] VF nearest(std::size_t batch, VF value, float moved = 0) const {
    return hn::Mul(multiplier(batch, value, moved), spacing_.batch(batch));
  }

  void store_multipliers(std::size_t batch, VF value, std::int8_t* out) const {
    const hn::Rebind<std::int8_t, DF> bytes;
    hn::StoreU(hn::DemoteTo(bytes, hn::NearestInt(multiplier(batch, value))), bytes,
               out + batch * kLanes);
  }

 private:
  GroupValues spacing_;
  GroupValues inverse_;
  float lowest_ = 0;
  float highest_ = 0;
};

template <std::size_t kGroupValues, Levels kLevels>
class TileSearch {
 public:
  TileSearch(const BlockFormat& format, std::size_t values, BlockTile& tile)
      : format_(format),
        tile_(tile),
        groups_(values / kGroupValues),
        blocks_(values / format.block_values),
        batch_count_(divide_up(groups_, kLanes)),
        base_limit_(format.groups_per_block() > 1 ? 0 : FLT_MAX) {}

  void run(const float* values, const TileImportance& importance) {
    const bool use_weighted = !importance.columns.empty() && !format_.weighted_trials.empty();
    const std::span<const Trial> trials = use_weighted ? format_.weighted_trials : format_.trials;
    load(values, importance, !trials.empty());
    for (const Trial& trial : trials) {
      if (trial.from == Trial::From::Multipliers && !fixed_) fix_block_scales();
      fixed_ ? try_on_all<true>(trial) : try_on_all<false>(trial);
    }
    store();
  }

 private:
  using Batch = GroupBatch<kGroupValues, kLevels>;
  static constexpr bool kHasBase = Batch::kHasBase;

  /// In the units of the values.
  struct Fit {
    VF step;
    VF base;
    VF error;
  };

  void load(const float* values, const TileImportance& importance, bool searching) {
    const auto span = static_cast<float>(kHasBase ? format_.highest_level : -format_.lowest_level);
    std::size_t column = importance.first_column;
    for (std::size_t index = 0; index < batch_count_; ++index) {
      VF x[kGroupValues];
      transpose_groups(group_starts<kGroupValues>(values, index * kLanes, groups_), x);
      Batch& batch = batches_[index];
      batch.measure(x, base_limit_);
      if (!searching) {
        step_.set_batch(index, hn::Div(hn::Abs(batch.range), splat(span)));
        base_.set_batch(index, batch.origin);
        continue;
      }
      step_.set_batch(index, hn::Div(batch.range, splat(span)));
      base_.set_batch(index, batch.origin);
      error_.set_batch(index, splat(FLT_MAX));
      if (importance.columns.empty()) {
        batch.template weigh<false>(x, x);
        continue;
      }
      VF weights[kGroupValues];
      transpose_groups(next_importance<kGroupValues>(importance.columns, column), weights);
      batch.template weigh<true>(x, weights);
    }
  }

  void fix_block_scales() {
    steps_.fix(format_, step_, blocks_, 1, tile_.scale);
    if constexpr (kHasBase) bases_.fix(format_, base_, blocks_, -1, tile_.offset);
    for (std::size_t index = 0; index < batch_count_; ++index) {
      free_step_.set_batch(index, step_.batch(index));
      free_base_.set_batch(index, base_.batch(index));
      error_.set_batch(index, splat(FLT_MAX));
    }
    fixed_ = true;
  }

  // One trial on every batch before the next, so that long chains of dependent operations overlap.
  template <bool kFixed>
  void try_on_all(const Trial& trial) {
    const VS lowest = hn::Set(DS(), static_cast<std::int16_t>(format_.lowest_level));
    const VS highest = hn::Set(DS(), static_cast<std::int16_t>(format_.highest_level));
    LevelSums sums[kBatches];
    VF densities[kBatches];
    VF shifts[kBatches];
    for (std::size_t index = 0; index < batch_count_; ++index) {
      const Batch& batch = batches_[index];
      if (trial.from == Trial::From::Range) {
        densities[index] = splat(trial.a);
        shifts[index] = splat(-trial.b / trial.a);
        continue;
      }
      const bool best = trial.from == Trial::From::Best;
      const VF step =
          best ? step_.batch(index) : steps_.nearest(index, free_step_.batch(index), trial.a);
      densities[index] = hn::Mul(batch.unit, inverse_step(step));
      shifts[index] = hn::Zero(DF());
      if constexpr (kHasBase) {
        const VF base =
            best ? base_.batch(index) : bases_.nearest(index, free_base_.batch(index), trial.b);
        shifts[index] = hn::Mul(hn::Sub(base, batch.origin), batch.inverse_unit);
      }
    }
    for (std::size_t index = 0; index < batch_count_; ++index) {
      sums[index] = batches_[index].round(densities[index], shifts[index], lowest, highest);
    }
    for (std::size_t index = 0; index < batch_count_; ++index) {
      const Fit found = fit<kFixed>(index, sums[index]);
      // Errors are negative. The margin keeps rounding noise from breaking ties.
      const auto better = hn::Lt(found.error, hn::Mul(error_.batch(index), splat(1 + 0x1p-21F)));
      error_.set_batch(index, hn::IfThenElse(better, found.error, error_.batch(index)));
      step_.set_batch(index, hn::IfThenElse(better, found.step, step_.batch(index)));
      if constexpr (kHasBase)
        base_.set_batch(index, hn::IfThenElse(better, found.base, base_.batch(index)));
    }
  }

  /// Fits u = slope * q + shift. The error leaves out the sum of w * u * u, which no fit changes.
  template <bool kFixed>
  [[nodiscard]] HWY_INLINE Fit fit(std::size_t index, const LevelSums& sums) const {
    using hn::Add, hn::Div, hn::Max, hn::Mul, hn::Sub;
    const Batch& batch = batches_[index];
    const auto storable_step = [&](VF slope) HWY_ATTR {
      const VF step = Mul(slope, batch.unit);
      if constexpr (kFixed) return steps_.nearest(index, step);
      return kHasBase ? Max(step, hn::Zero(DF())) : step;
    };
    // The sums are whole numbers, and where qq is 0 so are the others.
    const VF qq = Max(sums.qq, splat(1));
    VF target = sums.uq;
    Fit found{hn::Zero(DF()), hn::Zero(DF()), hn::Zero(DF())};
    if constexpr (kHasBase) {
      const VF spread = Sub(Mul(batch.weight_sum, sums.qq), Mul(sums.q, sums.q));
      const VF together = Sub(Mul(batch.weight_sum, sums.uq), Mul(sums.q, batch.position_sum));
      // Levels that are all the same leave the slope open, and the base does the work.
      const auto varied = hn::Gt(spread, Mul(Mul(batch.weight_sum, qq), splat(1e-6F)));
      const VF first_step = storable_step(hn::IfThenElseZero(varied, Div(together, spread)));
      const VF rest = Sub(batch.position_sum, Mul(Mul(first_step, batch.inverse_unit), sums.q));
      const VF base = Add(Mul(Div(rest, batch.weight_sum), batch.unit), batch.origin);
      found.base = kFixed ? bases_.nearest(index, base) : hn::Min(base, splat(base_limit_));
      const VF shift = Mul(Sub(found.base, batch.origin), batch.inverse_unit);
      target = Sub(target, Mul(shift, sums.q));
      found.error = Mul(
          shift, Sub(Mul(shift, batch.weight_sum), Add(batch.position_sum, batch.position_sum)));
    }
    found.step = storable_step(Div(target, qq));
    const VF slope = Mul(found.step, batch.inverse_unit);
    found.error = Add(found.error, Mul(slope, Sub(Mul(slope, sums.qq), Add(target, target))));
    return found;
  }

  void store() {
    if (format_.groups_per_block() == 1) {
      for (std::size_t index = 0; index < batch_count_; ++index) {
        step_.set_batch(index, hn::Add(step_.batch(index), hn::Zero(DF())));
        base_.set_batch(index, hn::Add(base_.batch(index), hn::Zero(DF())));
      }
      store_scales({step_.values, blocks_}, tile_.scale);
      if constexpr (kHasBase) store_scales({base_.values, blocks_}, tile_.offset);
    } else {
      for (std::size_t index = 0; index < batch_count_; ++index) {
        steps_.store_multipliers(index, step_.batch(index), tile_.scale_multiplier.data());
        if constexpr (kHasBase)
          bases_.store_multipliers(index, base_.batch(index), tile_.offset_multiplier.data());
      }
    }
    resolve_scales(format_, blocks_, tile_);
  }

  static constexpr std::size_t kBatches = BlockTile::kValues / kGroupValues / kLanes;

  Batch batches_[kBatches];
  // The best fit so far.
  GroupValues step_;
  GroupValues base_;
  GroupValues error_;
  // The best fit when the block's scales were fixed.
  GroupValues free_step_;
  GroupValues free_base_;
  Multiples steps_;
  Multiples bases_;

  const BlockFormat& format_;
  BlockTile& tile_;
  std::size_t groups_;
  std::size_t blocks_;
  std::size_t batch_count_;
  float base_limit_;
  bool fixed_ = false;
};

template <std::size_t kGroupValues, Levels kLevels>
void search_as(const BlockFormat& format, std::span<const float> values,
               const TileImportance& importance, BlockTile& tile) {
  TileSearch<kGroupValues, kLevels>(format, values.size(), tile).run(values.data(), importance);
}

void search_tile(const BlockFormat& format, std::span<const float> values,
                 const TileImportance& importance, BlockTile& tile) {
  using enum Levels;
  const bool wide = format.group_values == 32;
  const auto search = format.levels == Table ? search_as<32, Table>
                      : format.levels == Affine
                          ? (wide ? search_as<32, Affine> : search_as<16, Affine>)
                          : (wide ? search_as<32, Symmetric> : search_as<16, Symmetric>);
  search(format, values, importance, tile);
}

}  // namespace
}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitlathe {

HWY_EXPORT(search_tile);

void choose_scales(const BlockFormat& format, std::span<const float> values,
                   const TileImportance& importance, BlockTile& tile) {
  if (format.levels == Levels::Grid) {
    search_grid(format, values, importance, GridGoal::BlockScales, tile);
  } else if (format.has_single_step()) {
    choose_single_steps(format, values, importance, tile);
  } else {
    HWY_DYNAMIC_DISPATCH(search_tile)(format, values, importance, tile);
  }
}

}  // namespace bitlathe
#endif
