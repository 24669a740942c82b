#include "codecs/blocks/panel_search.h"

#include <cfloat>

#include "codecs/floats.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codecs/blocks/panel_search.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "codecs/blocks/grid-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {
namespace {

using hn::Add, hn::Div, hn::IfThenElse, hn::Mul, hn::Sub;

constexpr std::size_t kLongestGroup = 32;
using Group = VF[kLongestGroup];

/// The steps, or the bases, that a format can store for each lane.
class Storable {
 public:
  Storable(const BlockFormat& format, const float* spacings, std::size_t row)
      : halves_(format.groups_per_block() == 1), powers_(format.levels == Levels::Fp4) {
    if (halves_) return;
    // A grid's multipliers are odd, so they are counted from the lowest in strides of two.
    const float stride = format.levels == Levels::Grid ? 2 : 1;
    const VF spacing = hn::LoadU(DF(), spacings + row);
    lowest_ = Mul(spacing, splat(static_cast<float>(format.lowest_multiplier)));
    stride_ = Mul(spacing, splat(stride));
    inverse_ = inverse_step(stride_);
    most_strides_ =
        splat(static_cast<float>(format.highest_multiplier - format.lowest_multiplier) / stride);
  }

  [[nodiscard]] VF nearest(VF value, float moved = 0) const {
    const DF d;
    if (powers_) {
      const VF above =
          IfThenElse(hn::Gt(value, splat(kSmallestFp4Scale)), value, splat(kSmallestFp4Scale));
      const VI bits = hn::BitCast(DI(), hn::Min(above, splat(0x1p60F)));
      return hn::And(hn::BitCast(d, Add(bits, hn::Set(DI(), 1 << 22))), hn::Inf(d));
    }
    if (halves_) {
      const VF inside = hn::Clamp(value, splat(-kLargestF16), splat(kLargestF16));
      return Add(hn::PromoteTo(d, hn::DemoteTo(hn::Rebind<hwy::float16_t, DF>(), inside)),
                 hn::Zero(d));
    }
    const VF strides = Add(Mul(Sub(value, lowest_), inverse_), splat(moved));
    return Add(lowest_, Mul(hn::Round(hn::Clamp(strides, hn::Zero(d), most_strides_)), stride_));
  }

 private:
  VF lowest_ = hn::Zero(DF());
  VF stride_ = hn::Zero(DF());
  VF inverse_ = hn::Zero(DF());
  VF most_strides_ = hn::Zero(DF());
  bool halves_;
  bool powers_;
};

/// The search on as many rows of a panel as a vector has lanes.
class LaneSearch {
 public:
  LaneSearch(const BlockFormat& format, const GroupPanel& panel, std::size_t row)
      : format_(format),
        panel_(panel),
        row_(row),
        size_(format.group_values),
        has_base_(format.levels == Levels::Affine),
        steps_(format, panel.step_spacings, row),
        bases_(format, panel.base_spacings, row) {
    for (std::size_t j = 0; j < size_; ++j) {
      values_[j] = hn::LoadU(DF(), panel.values + j * GroupPanel::kRows + row);
      gains_[j] = splat(1 / coupling(j, j));
      targets_[j] = values_[j];
      best_codes_[j] = best_errors_[j] = ones_[j] = hn::Zero(DF());
    }
    weigh_targets(weighted_values_);
    if (!has_base_) return;
    for (std::size_t j = 0; j < size_; ++j) targets_[j] = splat(1);
    weigh_targets(ones_);
  }

  void run(std::span<const Trial> trials) {
    VF low = splat(FLT_MAX);
    VF high = splat(-FLT_MAX);
    for (std::size_t j = 0; j < size_; ++j) {
      low = hn::Min(low, values_[j]);
      high = hn::Max(high, values_[j]);
    }
    const VF zero = hn::Zero(DF());
    const VF origin = !has_base_ ? zero : format_.groups_per_block() > 1 ? hn::Min(low, zero) : low;
    VF range = has_base_ ? Sub(high, origin)
                         : IfThenElse(hn::Gt(high, hn::Neg(low)), hn::Neg(high), hn::Neg(low));
    if (format_.lowest_level == -format_.highest_level) range = hn::Abs(range);
    range = Add(range, zero);

    const bool is_grid = format_.levels == Levels::Grid;
    const VF root_mean_square =
        hn::Sqrt(Div(dot(values_, values_), splat(static_cast<float>(size_))));

    for (const Trial& trial : trials) {
      VF step = steps_.nearest(best_step_, trial.a);
      VF base = has_base_ ? bases_.nearest(best_base_, trial.b) : zero;
      if (trial.from == Trial::From::Range) {
        const VF size =
            is_grid ? Add(root_mean_square, Mul(Sub(range, root_mean_square), splat(trial.b)))
                    : range;
        const VF wanted = Div(size, splat(trial.a));
        step = steps_.nearest(wanted);
        if (has_base_) base = bases_.nearest(Sub(origin, Mul(wanted, splat(trial.b))));
      }
      for (const Shifts shifts : shift_choices(format_)) {
        round(step, base, shifts, trial.points);
        refit(step, base);
      }
    }
    hn::StoreU(best_step_, DF(), panel_.steps + row_);
    hn::StoreU(best_base_, DF(), panel_.bases + row_);
    for (std::size_t j = 0; j < size_; ++j) {
      hn::StoreU(best_codes_[j], DF(), panel_.codes + j * GroupPanel::kRows + row_);
      hn::StoreU(best_errors_[j], DF(), panel_.errors + j * GroupPanel::kRows + row_);
    }
  }

 private:
  [[nodiscard]] float coupling(std::size_t j, std::size_t k) const {
    return panel_.feedback[j * panel_.feedback_stride + k];
  }

  /// Returns the weighted error of restoring value j as `restored`, and feeds it forward.
  HWY_INLINE VF settle(std::size_t j, VF restored) {
    const VF error = Mul(Sub(targets_[j], restored), gains_[j]);
    const float* couplings = panel_.feedback + j * panel_.feedback_stride;
    const std::size_t size = size_;
    for (std::size_t k = j + 1; k < size; ++k)
      targets_[k] = hn::NegMulAdd(error, splat(couplings[k]), targets_[k]);
    return error;
  }

  /// Errors are linear in the values, and these are the errors of restoring the targets as zeros.
  void weigh_targets(Group& out) {
    for (std::size_t j = 0; j < size_; ++j) out[j] = settle(j, hn::Zero(DF()));
  }

  template <class Rounding>
  void round_singly(VF step, VF base) {
    const Rounding levels(format_);
    const VF inverse = inverse_step(step);
    for (std::size_t j = 0; j < size_; ++j) {
      const VI code = levels.nearest_code(Mul(Sub(targets_[j], base), inverse));
      codes_[j] = hn::ConvertTo(DF(), code);
      errors_[j] = settle(j, Add(Mul(Rounding::level_of(code), step), base));
    }
  }

  /// The signs, as +-1, of the values from `first` to the end of their eight. If the grid needs an
  /// even number to be negative, the value that loses least by it gets the wrong sign.
  HWY_INLINE void choose_signs(const Grid& grid, std::size_t first, VF step, VF (&signs)[8]) const {
    if (grid.signs == Grid::Signs::Shift) {
      for (VF& sign : signs) sign = splat(1);
      return;
    }
    const bool even = grid.signs == Grid::Signs::Even;
    const std::size_t start = first / 8 * 8;
    VF parity = splat(1);
    VF least = splat(FLT_MAX);
    VF cheapest = splat(7);
    for (std::size_t j = start; j < start + 8; ++j) {
      signs[j - start] =
          hn::CopySignToAbs(splat(1), j < first ? codes_[j] : Add(targets_[j], hn::Zero(DF())));
      if (!even) continue;
      parity = Mul(parity, signs[j - start]);
      if (j < first) continue;
      // A value with the wrong sign gets the smallest level.
      const VF size = hn::Abs(targets_[j]);
      const VF cost =
          Mul(Mul(size, hn::MulAdd(step, splat(4 * grid.lowest), size)), Mul(gains_[j], gains_[j]));
      cheapest = IfThenElse(hn::Lt(cost, least), splat(static_cast<float>(j - start)), cheapest);
      least = hn::Min(least, cost);
    }
    if (!even) return;
    for (std::size_t i = first - start; i < 8; ++i) {
      signs[i] = IfThenElse(hn::Eq(cheapest, splat(static_cast<float>(i))), Mul(signs[i], parity),
                            signs[i]);
    }
  }

  /// The cell of the values from `first` on, once they are multiplied by `to_levels`.
  template <std::size_t kDimensions>
  [[nodiscard]] HWY_INLINE VI cell_of(const Grid& grid, std::size_t first,
                                      const VF (&to_levels)[kDimensions], int shift) const {
    const VF digits = splat(static_cast<float>(grid.digits));
    const VF lowest = splat(grid.lowest + static_cast<float>(shift));
    VF cell = hn::Zero(DF());
    for (std::size_t i = kDimensions; i-- > 0;) {
      const VF digit =
          Mul(hn::MulSub(targets_[first + i], to_levels[i], lowest), splat(1 / grid.spacing));
      const VF inside =
          hn::IfThenElseZero(hn::Gt(digit, hn::Zero(DF())), hn::Min(digit, Sub(digits, splat(1))));
      cell = hn::MulAdd(cell, digits, hn::Round(inside));
    }
    return round_small(cell);
  }

  template <std::size_t kDimensions>
  void round_to_grid(const Grid& grid, VF step, Shifts shifts, std::size_t count) {
    const GridPoints table(grid);
    const VF inverse = inverse_step(step);
    for (std::size_t first = 0; first < size_; first += kDimensions) {
      VF eight_signs[8];
      choose_signs(grid, first, step, eight_signs);
      const VF* signs = eight_signs + first % 8;
      VF signed_steps[kDimensions];
      VF to_levels[kDimensions];
      for (std::size_t i = 0; i < kDimensions; ++i) {
        signed_steps[i] = Mul(signs[i], step);
        to_levels[i] = Mul(signs[i], inverse);
      }

      const float* couplings[kDimensions];
      for (std::size_t i = 0; i < kDimensions; ++i)
        couplings[i] = panel_.feedback + (first + i) * panel_.feedback_stride + first;
      VI nearest = hn::Zero(DI());
      VF least = hn::Inf(DF());
      const auto consider = [&](VI point) HWY_ATTR {
        VF errors[kDimensions];
        VF cost = hn::Zero(DF());
        HWY_UNROLL(8)
        for (std::size_t i = 0; i < kDimensions; ++i) {
          VF miss = hn::NegMulAdd(table.level(point, i), signed_steps[i], targets_[first + i]);
          for (std::size_t k = 0; k < i; ++k)
            miss = hn::NegMulAdd(errors[k], splat(couplings[k][i]), miss);
          errors[i] = Mul(miss, gains_[first + i]);
          cost = hn::MulAdd(errors[i], errors[i], cost);
        }
        // Even after an overflow, some point is kept.
        const auto worse = hn::Gt(cost, least);
        nearest = IfThenElse(hn::RebindMask(DI(), worse), nearest, point);
        least = IfThenElse(worse, least, cost);
      };
      for (const int shift : shifts)
        table.for_each_near(cell_of(grid, first, to_levels, shift), shift, count, consider);
      for (std::size_t i = 0; i < kDimensions; ++i) {
        codes_[first + i] = Mul(table.level(nearest, i), signs[i]);
        errors_[first + i] = settle(first + i, Mul(codes_[first + i], step));
      }
    }
  }

  /// `shifts` and `count` are for a grid.
  void round(VF step, VF base, Shifts shifts, std::size_t count) {
    for (std::size_t j = 0; j < size_; ++j) targets_[j] = values_[j];
    switch (format_.levels) {
      case Levels::Grid: {
        const Grid& grid = format_.grid();
        return grid.dimensions == 4 ? round_to_grid<4>(grid, step, shifts, count)
                                    : round_to_grid<8>(grid, step, shifts, count);
      }
      case Levels::Table:
        return round_singly<TableLevels>(step, base);
      case Levels::Sign:
        return round_singly<SignLevels>(step, base);
      case Levels::Fp4:
        return round_singly<Fp4Levels>(step, base);
      default:
        return round_singly<UniformLevels>(step, base);
    }
  }

  [[nodiscard]] VF dot(const Group& a, const Group& b) const {
    VF even = hn::Zero(DF());
    VF odd = hn::Zero(DF());
    for (std::size_t j = 0; j < size_; j += 2) {
      even = Add(even, Mul(a[j], b[j]));
      odd = Add(odd, Mul(a[j + 1], b[j + 1]));
    }
    return Add(even, odd);
  }

  /// Refits the step and base that were just rounded with, and keeps the result if it is best.
  void refit(VF step, VF base) {
    // errors = weighted_values - step * levels - base * ones, which gives the weighted levels.
    Group levels;
    const VF inverse = inverse_step(step);
    for (std::size_t j = 0; j < size_; ++j) {
      levels[j] = Mul(Sub(Sub(weighted_values_[j], errors_[j]), Mul(base, ones_[j])), inverse);
    }
    const VF ll = dot(levels, levels);
    VF el = dot(errors_, levels);
    VF new_base = base;
    if (has_base_) {
      const VF oo = dot(ones_, ones_);
      const VF lo = dot(levels, ones_);
      const VF eo = dot(errors_, ones_);
      const VF spread = Sub(Mul(ll, oo), Mul(lo, lo));
      const auto varied = hn::Gt(spread, Mul(Mul(ll, oo), splat(1e-5F)));
      const VF joint = hn::IfThenElseZero(varied, Div(Sub(Mul(el, oo), Mul(eo, lo)), spread));
      const VF first_move = Sub(steps_.nearest(Add(step, joint)), step);
      new_base = bases_.nearest(Add(base, Div(Sub(eo, Mul(first_move, lo)), oo)));
      el = Sub(el, Mul(Sub(new_base, base), lo));
    }
    const VF new_step = steps_.nearest(Add(step, Mul(el, inverse_step(ll))));
    for (std::size_t j = 0; j < size_; ++j) {
      errors_[j] = Sub(Sub(errors_[j], Mul(Sub(new_step, step), levels[j])),
                       Mul(Sub(new_base, base), ones_[j]));
    }

    const VF cost = dot(errors_, errors_);
    // Until something is kept, anything is, so that even overflow leaves valid codes.
    const auto better = hn::Or(hn::Lt(cost, best_cost_), hn::Eq(best_cost_, hn::Inf(DF())));
    best_cost_ = IfThenElse(better, cost, best_cost_);
    best_step_ = IfThenElse(better, new_step, best_step_);
    best_base_ = IfThenElse(better, new_base, best_base_);
    for (std::size_t j = 0; j < size_; ++j) {
      best_codes_[j] = IfThenElse(better, codes_[j], best_codes_[j]);
      best_errors_[j] = IfThenElse(better, errors_[j], best_errors_[j]);
    }
  }

  const BlockFormat& format_;
  const GroupPanel& panel_;
  std::size_t row_;
  std::size_t size_;
  bool has_base_;
  Storable steps_;
  Storable bases_;

  Group values_;
  Group gains_;
  Group weighted_values_;
  /// A group of ones, weighted; zeros without a base.
  Group ones_;
  // The attempt under way.
  Group targets_;
  Group codes_;
  Group errors_;

  Group best_codes_;
  Group best_errors_;
  VF best_step_ = hn::Zero(DF());
  VF best_base_ = hn::Zero(DF());
  VF best_cost_ = hn::Inf(DF());
};

void search_rows(const BlockFormat& format, std::span<const Trial> trials,
                 const GroupPanel& panel) {
  for (std::size_t row = 0; row < GroupPanel::kRows; row += kLanes)
    LaneSearch(format, panel, row).run(trials);
}

}  // namespace
}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitlathe {

HWY_EXPORT(search_rows);

void search_panel(const BlockFormat& format, std::span<const Trial> trials,
                  const GroupPanel& panel) {
  HWY_DYNAMIC_DISPATCH(search_rows)(format, trials, panel);
}

}  // namespace bitlathe
#endif
