// Rounding to a format's levels, and back. Included once for each SIMD target.
#if defined(BITLATHE_CODECS_BLOCKS_LEVELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BITLATHE_CODECS_BLOCKS_LEVELS_INL_H
#undef BITLATHE_CODECS_BLOCKS_LEVELS_INL_H
#else
#define BITLATHE_CODECS_BLOCKS_LEVELS_INL_H
#endif

#include "codecs/blocks/block_format.h"
#include "core/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {

HWY_INLINE VF splat(float value) { return hn::Set(DF(), value); }

/// kTableLevels + 127, whose first entry is zero. Looking up the bytes of a wider index therefore
/// gives an entry of that width.
HWY_INLINE VB raised_table() {
  const VB levels =
      hn::LoadDup128(DB(), reinterpret_cast<const std::uint8_t*>(kTableLevels.data()));
  return hn::Add(levels, hn::Set(DB(), 127));
}

/// kTableLevels[index], for lanes of any integer width.
template <class V>
HWY_INLINE V table_level(V index) {
  const hn::DFromV<V> d;
  return hn::Sub(hn::TableLookupBytes(hn::BitCast(d, raised_table()), index), hn::Set(d, 127));
}

/// The index of a level in kTableLevels is close to 8 + t * (kSlope - |t| / 2) / 32768, where
/// t = 4 * level - kCentre: within a fifth at the midpoints between levels.
inline constexpr int kTableCentre = 7;
inline constexpr int kTableSlope = 746;

/// A value within +-2^22, rounded into the low bits of its lane. The high 10 bits are not its own.
/// NearestInt would spend three more instructions on values out of range.
HWY_INLINE VI round_into_low_bits(VF value) {
  return hn::BitCast(DI(), hn::Add(value, hn::Set(DF(), 0x1.8p23F)));
}

HWY_INLINE VI round_small(VF value) {
  return hn::Sub(round_into_low_bits(value), round_into_low_bits(hn::Zero(DF())));
}

/// Whole-number levels, each its own code.
class UniformLevels {
 public:
  explicit UniformLevels(const BlockFormat& format)
      : lowest_(hn::Set(DF(), static_cast<float>(format.lowest_level))),
        highest_(hn::Set(DF(), static_cast<float>(format.highest_level))) {}

  [[nodiscard]] VI nearest_code(VF level) const {
    return round_small(hn::Clamp(level, lowest_, highest_));
  }
  static VF level_of(VI code) { return hn::ConvertTo(DF(), code); }

 private:
  VF lowest_;
  VF highest_;
};

class TableLevels {
 public:
  explicit TableLevels(const BlockFormat& /*format*/) {}

  static VI nearest_code(VF level) {
    const DF d;
    // The curve finds the two levels on either side; their midpoint decides.
    const VF inside = hn::Clamp(level, hn::Set(d, -120), hn::Set(d, 105));
    const VF t = hn::Sub(inside, hn::Set(d, kTableCentre / 4.0F));
    const VF slope =
        hn::Sub(hn::Set(d, kTableSlope / 8192.0F), hn::Mul(hn::Abs(t), hn::Set(d, 1 / 4096.0F)));
    const VI below = round_small(hn::Add(hn::Mul(t, slope), hn::Set(d, 7.5F)));
    const VI above = hn::Add(below, hn::Set(DI(), 1));
    const VF twice_middle = hn::ConvertTo(d, hn::Add(table_level(below), table_level(above)));
    return hn::IfThenElse(hn::RebindMask(DI(), hn::Gt(hn::Add(inside, inside), twice_middle)),
                          above, below);
  }
  static VF level_of(VI code) { return hn::ConvertTo(DF(), table_level(code)); }
};

class SignLevels {
 public:
  explicit SignLevels(const BlockFormat& /*format*/) {}

  static VI nearest_code(VF level) {
    return hn::Or(hn::BroadcastSignBit(hn::BitCast(DI(), level)), hn::Set(DI(), 1));
  }
  static VF level_of(VI code) { return hn::ConvertTo(DF(), code); }
};

/// Levels are 1 apart up to 4, then 2 apart up to 8, and the last is 12. Each is its own code.
class Fp4Levels {
 public:
  explicit Fp4Levels(const BlockFormat& /*format*/) {}

  static VI nearest_code(VF level) {
    const VF size = hn::IfThenElse(hn::Lt(hn::Abs(level), splat(12)), hn::Abs(level), splat(12));
    // Adding a float whose last bit is worth the gap between levels rounds to that gap.
    const VF octave = hn::And(hn::Max(size, splat(2)), hn::Inf(DF()));
    const VF large = hn::Mul(octave, splat(0x1p22F));
    return round_small(hn::CopySignToAbs(hn::Sub(hn::Add(size, large), large), level));
  }
  static VF level_of(VI code) { return hn::ConvertTo(DF(), code); }
};

/// 1 / step, and 0 for a step of next to 0, whose levels all mean the same.
HWY_INLINE VF inverse_step(VF step) {
  return hn::IfThenZeroElse(hn::Lt(hn::Abs(step), splat(1e-20F)), hn::Div(hn::Set(DF(), 1), step));
}

}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
