// The loops that every scaled format runs. A format supplies the arithmetic for one vector.
#if defined(BITLATHE_CODECS_SCALED_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BITLATHE_CODECS_SCALED_INL_H
#undef BITLATHE_CODECS_SCALED_INL_H
#else
#define BITLATHE_CODECS_SCALED_INL_H
#endif

#include <algorithm>
#include <span>

#include "codecs/scaled.h"
#include "core/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {

/// One code for each float lane.
using DCode = hn::Rebind<std::uint8_t, DF>;
using VCode = hn::Vec<DCode>;

struct LaneParams {
  VF scale;
  VI zero_point;
  VF offset;
};

/// Calls `body(begin, end, params_at)` on stretches that cover [0, count), where `params_at(i, n)`
/// gives the parameters of the `n` values from `i` on.
template <class Body>
HWY_INLINE void for_each_run(std::size_t count, const Scaling scaling, Body body) {
  const DF d;
  const DI di;
  if (scaling.run == 1) {
    body(0, count, [&](std::size_t i, std::size_t n) HWY_ATTR {
      return LaneParams{
          hn::LoadNOr(hn::Set(d, 1), d, scaling.scales + i, n),
          scaling.zero_points ? hn::LoadN(di, scaling.zero_points + i, n) : hn::Zero(di),
          scaling.offsets ? hn::LoadN(d, scaling.offsets + i, n) : hn::Zero(d)};
    });
    return;
  }
  for (std::size_t begin = 0, run = 0; begin < count; begin += scaling.run, ++run) {
    const LaneParams params = {hn::Set(d, scaling.scales[run]),
                               hn::Set(di, scaling.zero_points ? scaling.zero_points[run] : 0),
                               hn::Set(d, scaling.offsets ? scaling.offsets[run] : 0)};
    body(begin, std::min(count, begin + scaling.run),
         [&](std::size_t, std::size_t) HWY_ATTR { return params; });
  }
}

/// Narrows `code_at(i, n)`, whose lanes are 0..255, into codes [begin, end).
template <class CodeAt>
HWY_INLINE void store_codes(std::size_t begin, std::size_t end, std::uint8_t* codes,
                            CodeAt code_at) {
  std::size_t i = begin;
  for (; i + 4 * kLanes <= end; i += 4 * kLanes) {
    const VS low = hn::OrderedDemote2To(DS(), code_at(i, kLanes), code_at(i + kLanes, kLanes));
    const VS high = hn::OrderedDemote2To(DS(), code_at(i + 2 * kLanes, kLanes),
                                         code_at(i + 3 * kLanes, kLanes));
    hn::StoreU(hn::OrderedDemote2To(DB(), low, high), DB(), codes + i);
  }
  for (; i < end; i += kLanes) {
    const std::size_t n = std::min(kLanes, end - i);
    hn::StoreN(hn::DemoteTo(DCode(), code_at(i, n)), DCode(), codes + i, n);
  }
}

/// Stores `value_at(i, n)` as values [begin, end).
template <class ValueAt>
HWY_INLINE void store_values(std::size_t begin, std::size_t end, float* values, ValueAt value_at) {
  std::size_t i = begin;
  for (; i + 2 * kLanes <= end; i += 2 * kLanes) {
    hn::StoreU(value_at(i, kLanes), DF(), values + i);
    hn::StoreU(value_at(i + kLanes, kLanes), DF(), values + i + kLanes);
  }
  for (; i < end; i += kLanes) {
    const std::size_t n = std::min(kLanes, end - i);
    hn::StoreN(value_at(i, n), DF(), values + i, n);
  }
}

/// ScaledFormat::encode, given `code_of(values, params)`.
template <class CodeOf>
HWY_INLINE bool encode_runs(std::span<const float> values, const Scaling& scaling,
                            std::uint8_t* codes, CodeOf code_of) {
  // x - x has no bits set unless x is NaN or infinite.
  VF non_finite = hn::Zero(DF());
  for_each_run(values.size(), scaling, [&](auto begin, auto end, auto params_at) HWY_ATTR {
    store_codes(begin, end, codes, [&](std::size_t i, std::size_t n) HWY_ATTR {
      const VF x = hn::LoadN(DF(), values.data() + i, n);
      non_finite = hn::Or(non_finite, hn::Sub(x, x));
      return code_of(x, params_at(i, n));
    });
  });
  return hn::AllFalse(DF(), hn::IsNaN(non_finite));
}

/// ScaledFormat::decode, given `value_of(codes, params)`.
template <class ValueOf>
HWY_INLINE void decode_runs(const std::uint8_t* codes, const Scaling& scaling,
                            std::span<float> values, ValueOf value_of) {
  for_each_run(values.size(), scaling, [&](auto begin, auto end, auto params_at) HWY_ATTR {
    store_values(begin, end, values.data(), [&](std::size_t i, std::size_t n) HWY_ATTR {
      return value_of(hn::LoadN(DCode(), codes + i, n), params_at(i, n));
    });
  });
}

}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
