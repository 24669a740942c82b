// Vectors of 16-bit floats, one for each float lane.
#if defined(BITLATHE_CODECS_HALVES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BITLATHE_CODECS_HALVES_INL_H
#undef BITLATHE_CODECS_HALVES_INL_H
#else
#define BITLATHE_CODECS_HALVES_INL_H
#endif

#include "codecs/floats.h"
#include "core/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {

using DHalf = hn::Rebind<std::uint16_t, DF>;
using VHalf = hn::Vec<DHalf>;

HWY_INLINE VF widen_f16_lanes(VHalf bits) {
  const VF wide = hn::PromoteTo(DF(), hn::BitCast(hn::Rebind<hwy::float16_t, DF>(), bits));
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  return wide;
#else
  // Where Highway emulates the conversion, it reads infinity and NaN as large numbers.
  const auto special = hn::Gt(hn::Abs(wide), hn::Set(DF(), kLargestF16));
  return hn::IfThenElse(special, hn::Or(wide, hn::Inf(DF())), wide);
#endif
}

}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
