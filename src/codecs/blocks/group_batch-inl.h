// Groups laid side by side, one in each 32-bit lane, and the sums that a least-squares fit of their
// steps needs. No operation crosses lanes, so the vector width cannot change a result.
//
// The sums are taken in 16-bit fixed point, two values to a lane: twice the speed of floats, and
// exact. Included once for each SIMD target.
#if defined(BITLATHE_CODECS_BLOCKS_GROUP_BATCH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BITLATHE_CODECS_BLOCKS_GROUP_BATCH_INL_H
#undef BITLATHE_CODECS_BLOCKS_GROUP_BATCH_INL_H
#else
#define BITLATHE_CODECS_BLOCKS_GROUP_BATCH_INL_H
#endif

#include <algorithm>
#include <array>

#include "codecs/blocks/levels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {

/// Where each lane's group starts.
using GroupStarts = std::array<const float*, kLanes>;

/// The groups from `first` on, of `groups` in all. Lanes past the end repeat the last group.
template <std::size_t kGroupValues>
HWY_INLINE GroupStarts group_starts(const float* values, std::size_t first, std::size_t groups) {
  GroupStarts starts;
  for (std::size_t lane = 0; lane < kLanes; ++lane)
    starts[lane] = values + std::min(first + lane, groups - 1) * kGroupValues;
  return starts;
}

/// The importance of the groups from `column` on, which is moved past them and around rows' ends.
template <std::size_t kGroupValues>
HWY_INLINE GroupStarts next_importance(std::span<const float> columns, std::size_t& column) {
  GroupStarts starts;
  for (const float*& start : starts) {
    start = &columns[column];
    column = column + kGroupValues == columns.size() ? 0 : column + kGroupValues;
  }
  return starts;
}

/// Four floats from each of the lanes `first`, `first` + 4, ...
template <class D>
HWY_INLINE hn::Vec<D> load_quads(D d, const GroupStarts& starts, std::size_t first,
                                 std::size_t at) {
  if constexpr (hn::MaxLanes(D()) == 4) {
    return hn::LoadU(d, starts[first] + at);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, load_quads(half, starts, first + hn::MaxLanes(half), at),
                       load_quads(half, starts, first, at));
  }
}

/// out[i] holds value `first` + i of every lane's group.
template <std::size_t kGroupValues>
HWY_INLINE void transpose_groups(const GroupStarts& starts, VF (&out)[kGroupValues],
                                 std::size_t first = 0) {
  const DF d;
  const hn::Repartition<std::uint64_t, DF> pairs;
  for (std::size_t i = 0; i < kGroupValues; i += 4) {
    const VF a = load_quads(d, starts, 0, first + i);
    const VF b = load_quads(d, starts, 1, first + i);
    const VF c = load_quads(d, starts, 2, first + i);
    const VF e = load_quads(d, starts, 3, first + i);
    const auto ab_low = hn::BitCast(pairs, hn::InterleaveLower(d, a, b));
    const auto ab_high = hn::BitCast(pairs, hn::InterleaveUpper(d, a, b));
    const auto ce_low = hn::BitCast(pairs, hn::InterleaveLower(d, c, e));
    const auto ce_high = hn::BitCast(pairs, hn::InterleaveUpper(d, c, e));
    out[i] = hn::BitCast(d, hn::InterleaveLower(pairs, ab_low, ce_low));
    out[i + 1] = hn::BitCast(d, hn::InterleaveUpper(pairs, ab_low, ce_low));
    out[i + 2] = hn::BitCast(d, hn::InterleaveLower(pairs, ab_high, ce_high));
    out[i + 3] = hn::BitCast(d, hn::InterleaveUpper(pairs, ab_high, ce_high));
  }
}

/// Folds `term(i)` over a group in four chains, to hide latency.
template <std::size_t kGroupValues, class Term, class Fold>
HWY_INLINE VF fold_group(Term term, Fold fold) {
  VF chains[4] = {term(0), term(1), term(2), term(3)};
  for (std::size_t i = 4; i < kGroupValues; i += 4) {
    for (std::size_t j = 0; j < 4; ++j) chains[j] = fold(chains[j], term(i + j));
  }
  return fold(fold(chains[0], chains[1]), fold(chains[2], chains[3]));
}

/// Rounds two floats, which must fit, into the halves of each lane.
HWY_INLINE VS fixed_pair(VF low, VF high) {
  return hn::OddEven(hn::BitCast(DS(), hn::ShiftLeft<16>(round_into_low_bits(high))),
                     hn::BitCast(DS(), round_into_low_bits(low)));
}

/// Weighted sums over a group, of its positions u and their levels q.
struct LevelSums {
  // GCC would compile implicit constructors without the target's instructions, which NEON needs.
  HWY_INLINE LevelSums() {}
  HWY_INLINE LevelSums(VF of_q, VF of_qq, VF of_uq) : q(of_q), qq(of_qq), uq(of_uq) {}

  VF q;
  VF qq;
  VF uq;
};

/// A value's position is u = (value - origin) / unit: from 0 to 1 with a base, and otherwise within
/// +-1, the value of largest magnitude being at -1 unless the levels are a grid's.
template <std::size_t kGroupValues, Levels kLevels>
class GroupBatch {
 public:
  HWY_INLINE GroupBatch() {}  // As for LevelSums.

  static constexpr bool kHasBase = kLevels == Levels::Affine;
  static constexpr std::int16_t kPositionOne = 1024;

  /// Two neighbouring values.
  struct Pair {
    HWY_INLINE Pair() {}  // As for LevelSums.

    VS position;
    VS weight;
    VS weighted_position;
  };

  Pair pairs[kGroupValues / 2];
  VF origin;
  /// The group's range: `unit`, but zero where that is kept away from zero.
  VF range;
  VF unit;
  VF inverse_unit;
  VF weight_sum;
  VF position_sum;

  /// `base_limit` is the highest base that the format stores.
  HWY_INLINE void measure(const VF (&x)[kGroupValues], float base_limit) {
    const auto value = [&](std::size_t i) HWY_ATTR { return x[i]; };
    const VF low =
        fold_group<kGroupValues>(value, [](VF a, VF b) HWY_ATTR { return hn::Min(a, b); });
    const VF high =
        fold_group<kGroupValues>(value, [](VF a, VF b) HWY_ATTR { return hn::Max(a, b); });
    // Adding zero turns -0, which Min and Max order differently by target, into 0.
    const VF zero = hn::Zero(DF());
    peak_ = hn::Max(hn::Max(hn::Abs(low), hn::Abs(high)), splat(kNegligible));
    if constexpr (kHasBase) {
      origin = hn::Add(hn::Min(low, splat(base_limit)), zero);
      range = hn::Add(hn::Sub(high, origin), zero);
      unit = hn::Max(range, hn::Mul(peak_, splat(0x1p-10F)));
    } else {
      origin = zero;
      range = hn::Sub(zero, hn::IfThenElse(hn::Gt(high, hn::Neg(low)), high, low));
      unit = kLevels == Levels::Grid ? peak_ : hn::CopySignToAbs(peak_, range);
    }
    inverse_unit = hn::Div(splat(1), unit);
  }

  /// Weights each value by its column's importance, if any, and by its own magnitude.
  template <bool kWeighted>
  HWY_INLINE void weigh(const VF (&x)[kGroupValues], const VF (&importance)[kGroupValues]) {
    const auto add = [](VF a, VF b) HWY_ATTR { return hn::Add(a, b); };
    const VF total =
        fold_group<kGroupValues>([&](std::size_t i) HWY_ATTR { return hn::Abs(x[i]); }, add);
    const VF floor = hn::Mul(total, splat(kMagnitudeFloor / kGroupValues));
    const VF to_weight = hn::Div(splat(kLargestWeight - kSmallestWeight), hn::Add(floor, peak_));
    VF to_share = splat(1);
    VF unseen_share = splat(1);
    if constexpr (kWeighted) {
      const VF most =
          fold_group<kGroupValues>([&](std::size_t i) HWY_ATTR { return importance[i]; },
                                   [](VF a, VF b) HWY_ATTR { return hn::Max(a, b); });
      // A group whose columns have no importance is treated as if they had the same.
      to_share = hn::Div(splat(1), most);
      unseen_share =
          hn::IfThenElse(hn::Lt(most, splat(kNoImportance)), splat(1), splat(kUnseenShare));
    }

    const DI di;
    const VS ones = hn::Set(DS(), 1);
    const VF to_position = hn::Mul(inverse_unit, splat(32767));
    VI weights = hn::Zero(di);
    VI positions = hn::Zero(di);
    for (std::size_t pair = 0; pair < kGroupValues / 2; ++pair) {
      VF u[2];
      VF w[2];
      for (std::size_t j = 0; j < 2; ++j) {
        const std::size_t i = 2 * pair + j;
        u[j] = hn::Mul(kHasBase ? hn::Sub(x[i], origin) : x[i], to_position);
        w[j] = hn::Mul(hn::Add(hn::Abs(x[i]), floor), to_weight);
        if constexpr (kWeighted) {
          const auto is_unseen = hn::Lt(importance[i], splat(kNoImportance));
          w[j] = hn::Mul(w[j],
                         hn::IfThenElse(is_unseen, unseen_share, hn::Mul(importance[i], to_share)));
        }
      }
      const VS position = fixed_pair(u[0], u[1]);
      const VS weight = hn::Add(fixed_pair(w[0], w[1]), hn::Set(DS(), kSmallestWeight));
      Pair& out = pairs[pair];
      out.position = hn::MulFixedPoint15(position, hn::Set(DS(), kPositionOne));
      out.weight = weight;
      // Weights that were kept small for the sake of w * q * q leave room for more bits here.
      out.weighted_position = hn::MulFixedPoint15(position, hn::ShiftLeft<kSpareBits>(weight));
      if constexpr (kHasBase) {
        weights = hn::Add(weights, hn::WidenMulPairwiseAdd(di, weight, ones));
        positions = hn::Add(positions, hn::WidenMulPairwiseAdd(di, out.weighted_position, ones));
      }
    }
    weight_sum = hn::ConvertTo(DF(), weights);
    position_sum = hn::Mul(hn::ConvertTo(DF(), positions), splat(kWeightedPositionUnit));
  }

  /// Rounds each position to the level nearest (u - shift) * density.
  [[nodiscard]] HWY_INLINE LevelSums round(VF density, VF shift, VS lowest, VS highest) const {
    const DS ds;
    const DI di;
    constexpr float kDensityOne = 32768.0F / kPositionOne * (kLevels == Levels::Table ? 4 : 1);
    const VS multiplier = both_halves(hn::Mul(density, splat(kDensityOne)), 32767);
    const VS start = both_halves(hn::Mul(shift, splat(kPositionOne)), 16384);
    VI q = hn::Zero(di);
    VI qq = hn::Zero(di);
    VI uq = hn::Zero(di);
    HWY_UNROLL(8)
    for (const Pair& pair : pairs) {
      VS level =
          hn::MulFixedPoint15(kHasBase ? hn::Sub(pair.position, start) : pair.position, multiplier);
      if constexpr (kLevels == Levels::Table) {
        const VS t = hn::Clamp(hn::Sub(level, hn::Set(ds, kTableCentre)), hn::Set(ds, -512),
                               hn::Set(ds, 448));
        const VS slope = hn::Sub(hn::Set(ds, kTableSlope), hn::ShiftRight<1>(hn::Abs(t)));
        level = table_level(hn::Add(hn::MulFixedPoint15(t, slope), hn::Set(ds, 8)));
      } else {
        level = hn::Clamp(level, lowest, highest);
      }
      if constexpr (kHasBase) q = hn::Add(q, hn::WidenMulPairwiseAdd(di, pair.weight, level));
      qq = hn::Add(qq, hn::WidenMulPairwiseAdd(di, pair.weight, hn::Mul(level, level)));
      uq = hn::Add(uq, hn::WidenMulPairwiseAdd(di, pair.weighted_position, level));
    }
    return {hn::ConvertTo(DF(), q), hn::ConvertTo(DF(), qq),
            hn::Mul(hn::ConvertTo(DF(), uq), splat(kWeightedPositionUnit))};
  }

  static HWY_INLINE VS both_halves(VF value, float limit) {
    const VF inside = hn::Clamp(value, splat(-limit), splat(limit));
    return fixed_pair(inside, inside);
  }

 private:
  /// Far below anything that an f16 scale can express.
  static constexpr float kNegligible = 1e-12F;
  /// The sum of 32 of w * q * q has to fit 31 bits.
  static constexpr int kSpareBits = kLevels == Levels::Table ? 3 : 0;
  static constexpr int kLargestWeight = 32767 >> kSpareBits;
  /// No higher: the column that makes a model's attention sinks can count a million times its
  /// neighbours, and the model is ruined if they outvote it.
  static constexpr std::int16_t kSmallestWeight = 1;
  static constexpr float kNoImportance = 1e-30F;
  /// Of the group's greatest importance. It keeps columns that have none from being clipped at
  /// will.
  static constexpr float kUnseenShare = 0x1p-9F;
  static constexpr float kWeightedPositionUnit = 32768.0F / 32767 / (1 << kSpareBits);

  VF peak_;
};

}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
