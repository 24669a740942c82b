#include "codecs/clipping.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codecs/clipping.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "codecs/scaled-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {
namespace {

HWY_FLATTEN std::size_t count_beyond(float widest_gap, std::span<const float> original,
                                     const float* restored, const Scaling& scaling) {
  const DF d;
  // Rounding moves a value by at most half the widest gap between codes, give or take the rounding
  // of the floats themselves.
  const VF reach = hn::Set(d, widest_gap * (0.5F + 0x1p-12F));
  VI clipped = hn::Zero(DI());
  for_each_run(
      original.size(), scaling, [&](std::size_t i, std::size_t end, auto params_at) HWY_ATTR {
        const auto count = [&](std::size_t n) HWY_ATTR {
          const VF x = hn::LoadN(d, &original[i], n);
          const VF allowed = hn::Add(hn::Mul(reach, params_at(i, n).scale),
                                     hn::Mul(hn::Abs(x), hn::Set(d, 0x1p-22F)));
          const auto beyond = hn::Gt(hn::AbsDiff(x, hn::LoadN(d, restored + i, n)), allowed);
          clipped = hn::Sub(clipped, hn::BitCast(DI(), hn::VecFromMask(d, beyond)));
        };
        for (; i + kLanes <= end; i += kLanes) count(kLanes);
        if (i < end) count(end - i);
      });
  return hn::ReduceSum(DI(), clipped);
}

}  // namespace
}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitlathe {

HWY_EXPORT(count_beyond);

std::size_t count_clipped_values(const ScaledFormat& format, std::span<const float> original,
                                 const float* restored, const Scaling& scaling) {
  return HWY_DYNAMIC_DISPATCH(count_beyond)(format.widest_gap, original, restored, scaling);
}

}  // namespace bitlathe
#endif
