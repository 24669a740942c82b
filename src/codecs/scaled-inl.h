// The loops that every scaled format runs. A format supplies the arithmetic for one vector.
// Functions that use them are HWY_FLATTEN, or GCC leaves calls to the lambdas in the loops.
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

// AVX2 narrows within each half of a vector. Putting four vectors in order once, at the end, saves
// two slow shuffles.
template <class D, class V>
HWY_INLINE hn::Vec<D> narrow_pair(D d, V first, V second) {
  if constexpr (HWY_TARGET == HWY_AVX2) return hn::ReorderDemote2To(d, first, second);
  return hn::OrderedDemote2To(d, first, second);
}

/// For bytes that come from two rounds of narrow_pair.
HWY_INLINE VB in_order(VB bytes) {
#if HWY_TARGET == HWY_AVX2
  constexpr std::int32_t kOrder[] = {0, 4, 1, 5, 2, 6, 3, 7};
  return hn::BitCast(
      DB(), hn::TableLookupLanes(hn::BitCast(DI(), bytes), hn::SetTableIndices(DI(), kOrder)));
#else
  return bytes;
#endif
}

/// Asks for the values a tile ahead, so that memory works while this tile is being computed.
HWY_INLINE void prefetch_ahead(const float* values) {
  constexpr std::size_t kAheadBytes = 16384;
  for (std::size_t line = 0; line < 4 * kLanes * sizeof(float); line += 64) {
    __builtin_prefetch(reinterpret_cast<const char*>(values) + kAheadBytes + line, 0, 2);
  }
}

/// Narrows `code_at(i, n)`, whose lanes are 0..255, into codes [begin, end).
template <class CodeAt>
HWY_INLINE void store_codes(const float* values, std::size_t begin, std::size_t end,
                            std::uint8_t* codes, CodeAt code_at) {
  const auto pair_at = [&](std::size_t i) HWY_ATTR {
    return narrow_pair(DS(), code_at(i, kLanes), code_at(i + kLanes, kLanes));
  };
  std::size_t i = begin;
  for (; i + 4 * kLanes <= end; i += 4 * kLanes) {
    prefetch_ahead(values + i);
    hn::StoreU(in_order(narrow_pair(DB(), pair_at(i), pair_at(i + 2 * kLanes))), DB(), codes + i);
  }
  for (; i + kLanes <= end; i += kLanes) {
    hn::StoreU(hn::DemoteTo(DCode(), code_at(i, kLanes)), DCode(), codes + i);
  }
  if (i < end) hn::StoreN(hn::DemoteTo(DCode(), code_at(i, end - i)), DCode(), codes + i, end - i);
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
    store_codes(values.data(), begin, end, codes, [&](std::size_t i, std::size_t n) HWY_ATTR {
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
