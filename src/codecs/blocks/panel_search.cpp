#include "codecs/blocks/panel_search.h"

#include <cfloat>

#include "codecs/blocks/grid.h"
#include "codecs/floats.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codecs/blocks/panel_search.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "codecs/blocks/levels-inl.h"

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
      : halves_(format.groups_per_block() == 1), free_(!halves_ && spacings == nullptr) {
    if (halves_ || free_) return;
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
    if (free_) return value;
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
  bool free_;
};

/// The search on as many rows of a panel as a vector has lanes.
template <bool kFeedback>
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
      gains_[j] = kFeedback ? splat(1 / coupling(j, j))
                            : hn::LoadU(DF(), panel.gains + j * GroupPanel::kRows + row);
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

    for (const Trial& trial : trials) {
      if (trial.from == Trial::From::Range) {
        const VF step = Div(range, splat(trial.a));
        attempt(steps_.nearest(step),
                has_base_ ? bases_.nearest(Sub(origin, Mul(step, splat(trial.b)))) : zero);
      } else {
        attempt(steps_.nearest(best_step_, trial.a),
                has_base_ ? bases_.nearest(best_base_, trial.b) : zero);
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
    if constexpr (kFeedback) {
      const float* couplings = panel_.feedback + j * panel_.feedback_stride;
      const std::size_t size = size_;
      for (std::size_t k = j + 1; k < size; ++k)
        targets_[k] = hn::NegMulAdd(error, splat(couplings[k]), targets_[k]);
    }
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
  HWY_INLINE void choose_signs(const Grid& grid, std::size_t first, VF (&signs)[8]) const {
    const std::size_t start = first / 8 * 8;
    VF parity = splat(1);
    VF least = splat(FLT_MAX);
    VF cheapest = splat(7);
    for (std::size_t j = start; j < start + 8; ++j) {
      signs[j - start] =
          hn::CopySignToAbs(splat(1), j < first ? codes_[j] : Add(targets_[j], hn::Zero(DF())));
      if (!grid.even_signs) continue;
      parity = Mul(parity, signs[j - start]);
      if (j < first) continue;
      const VF cost = Mul(hn::Abs(targets_[j]), Mul(gains_[j], gains_[j]));
      cheapest = IfThenElse(hn::Lt(cost, least), splat(static_cast<float>(j - start)), cheapest);
      least = hn::Min(least, cost);
    }
    if (!grid.even_signs) return;
    for (std::size_t i = first - start; i < 8; ++i) {
      signs[i] = IfThenElse(hn::Eq(cheapest, splat(static_cast<float>(i))), Mul(signs[i], parity),
                            signs[i]);
    }
  }

  template <std::size_t kDimensions>
  void round_to_grid(const Grid& grid, VF step) {
    const DF d;
    const DI di;
    const VI table = hn::BitCast(di, hn::LoadDup128(DB(), grid.magnitude_of.data()));
    const auto magnitude = [&](VI point, std::size_t i) HWY_ATTR {
      const VI nibble =
          hn::And(hn::ShiftRightSame(point, static_cast<int>(4 * i)), hn::Set(di, 15));
      return hn::ConvertTo(d, hn::TableLookupBytes(table, nibble));
    };
    const auto smallest = static_cast<float>(grid.magnitude_of[1]);
    const VF to_digit = splat(1 / (static_cast<float>(grid.magnitude_of[2]) - smallest));
    const VF digits = splat(static_cast<float>(grid.digits));
    const VF inverse = inverse_step(step);

    for (std::size_t first = 0; first < size_; first += kDimensions) {
      VF eight_signs[8];
      choose_signs(grid, first, eight_signs);
      const VF* signs = eight_signs + first % 8;
      VF signed_steps[kDimensions];
      VF cell = hn::Zero(d);
      for (std::size_t i = kDimensions; i-- > 0;) {
        signed_steps[i] = Mul(signs[i], step);
        const VF level = Mul(Mul(targets_[first + i], signs[i]), inverse);
        const VF digit = Mul(Sub(level, splat(smallest)), to_digit);
        const VF inside =
            hn::IfThenElseZero(hn::Gt(digit, hn::Zero(d)), hn::Min(digit, Sub(digits, splat(1))));
        cell = Add(Mul(cell, digits), hn::Round(inside));
      }

      const VI list = round_small(Mul(cell, splat(Grid::kNeighbours)));
      VI nearest = hn::GatherIndex(di, grid.neighbours.data(), list);
      VF least = splat(FLT_MAX);
      for (std::size_t n = 0; n < Grid::kNeighbours; ++n) {
        const VI point = hn::GatherIndex(di, grid.neighbours.data() + n, list);
        VF errors[kDimensions];
        VF cost = hn::Zero(d);
        HWY_UNROLL(8)
        for (std::size_t i = 0; i < kDimensions; ++i) {
          VF miss = Sub(targets_[first + i], Mul(magnitude(point, i), signed_steps[i]));
          if constexpr (kFeedback) {
            for (std::size_t k = 0; k < i; ++k)
              miss = hn::NegMulAdd(errors[k], splat(coupling(first + k, first + i)), miss);
          }
          errors[i] = Mul(miss, gains_[first + i]);
          cost = Add(cost, Mul(errors[i], errors[i]));
        }
        nearest = IfThenElse(hn::RebindMask(di, hn::Lt(cost, least)), point, nearest);
        least = hn::Min(least, cost);
      }
      for (std::size_t i = 0; i < kDimensions; ++i) {
        codes_[first + i] = Mul(magnitude(nearest, i), signs[i]);
        errors_[first + i] = settle(first + i, Mul(codes_[first + i], step));
      }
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

  /// Rounds with this step and base, refits them to the codes, and keeps the result if it is best.
  void attempt(VF step, VF base) {
    for (std::size_t j = 0; j < size_; ++j) targets_[j] = values_[j];
    if (format_.levels == Levels::Grid) {
      const Grid& grid = format_.grid();
      grid.dimensions == 4 ? round_to_grid<4>(grid, step) : round_to_grid<8>(grid, step);
    } else {
      format_.levels == Levels::Table ? round_singly<TableLevels>(step, base)
                                      : round_singly<UniformLevels>(step, base);
    }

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
  for (std::size_t row = 0; row < GroupPanel::kRows; row += kLanes) {
    if (panel.feedback != nullptr) {
      LaneSearch<true>(format, panel, row).run(trials);
    } else {
      LaneSearch<false>(format, panel, row).run(trials);
    }
  }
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
