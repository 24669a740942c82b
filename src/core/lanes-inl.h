// Short names for full vectors, shared by every kernel. Included once for each SIMD target.
#if defined(BITLATHE_CORE_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BITLATHE_CORE_LANES_INL_H
#undef BITLATHE_CORE_LANES_INL_H
#else
#define BITLATHE_CORE_LANES_INL_H
#endif

#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>

HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using DF = hn::ScalableTag<float>;
using DI = hn::ScalableTag<std::int32_t>;
using DS = hn::ScalableTag<std::int16_t>;
using DB = hn::ScalableTag<std::uint8_t>;
using VF = hn::Vec<DF>;
using VI = hn::Vec<DI>;
using VS = hn::Vec<DS>;
using VB = hn::Vec<DB>;

/// Floats in a vector: 4, 8 or 16.
inline constexpr std::size_t kLanes = hn::MaxLanes(DF());

}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
