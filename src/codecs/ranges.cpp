#include "codecs/ranges.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codecs/ranges.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "core/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {
namespace {

using DU = hn::RebindToUnsigned<DI>;

HWY_INLINE VI key_of(VI bits) {
  return hn::Xor(bits, hn::And(hn::BroadcastSignBit(bits), hn::Set(DI(), INT32_MAX)));
}

void widen_each(const float* values, std::size_t count, std::int32_t* lows, std::int32_t* highs) {
  const DI di;
  std::size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const VI key = key_of(hn::BitCast(di, hn::LoadU(DF(), values + i)));
    hn::StoreU(hn::Min(hn::LoadU(di, lows + i), key), di, lows + i);
    hn::StoreU(hn::Max(hn::LoadU(di, highs + i), key), di, highs + i);
  }
  for (; i < count; ++i) {
    const std::int32_t key = hn::GetLane(key_of(hn::BitCast(di, hn::Set(DF(), values[i]))));
    lows[i] = std::min(lows[i], key);
    highs[i] = std::max(highs[i], key);
  }
}

// Three comparisons of the raw bits cost less than making keys. The unsigned largest is the lowest
// negative value, the signed largest is the highest positive one, and the unsigned smallest stands
// in for whichever of them does not exist.
HWY_INLINE void widen_one(const float* values, std::size_t count, std::int32_t& low,
                          std::int32_t& high) {
  const DI di;
  const DU du;
  const auto bits_at = [&](std::size_t i)
                           HWY_ATTR { return hn::BitCast(du, hn::LoadU(DF(), values + i)); };
  auto largest = count >= kLanes
                     ? bits_at(count - kLanes)
                     : hn::BitCast(du, hn::LoadNOr(hn::Set(DF(), values[0]), DF(), values, count));
  auto smallest = largest;
  VI signed_largest = hn::BitCast(di, largest);
  const auto add = [&](auto a, auto b) HWY_ATTR {
    largest = hn::Max(largest, hn::Max(a, b));
    smallest = hn::Min(smallest, hn::Min(a, b));
    signed_largest = hn::Max(signed_largest, hn::Max(hn::BitCast(di, a), hn::BitCast(di, b)));
  };
  std::size_t i = 0;
  for (; i + 2 * kLanes < count; i += 2 * kLanes) add(bits_at(i), bits_at(i + kLanes));
  if (i + kLanes < count) add(bits_at(i), bits_at(i));
  const VI nearest_zero = key_of(hn::BitCast(di, smallest));
  low = std::min(low, hn::ReduceMin(di, hn::Min(key_of(hn::BitCast(di, largest)), nearest_zero)));
  high = std::max(high, hn::ReduceMax(di, hn::Max(key_of(signed_largest), nearest_zero)));
}

HWY_FLATTEN void widen_runs(const float* values, std::size_t count, std::size_t run,
                            std::int32_t* lows, std::int32_t* highs) {
  if (run == 1) {
    widen_each(values, count, lows, highs);
    return;
  }
  for (std::size_t begin = 0; begin < count; begin += run) {
    widen_one(values + begin, std::min(run, count - begin), *lows++, *highs++);
  }
}

}  // namespace
}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitlathe {

HWY_EXPORT(widen_runs);

void Extremes::widen(std::span<const float> values, std::size_t run, std::size_t first) {
  HWY_DYNAMIC_DISPATCH(widen_runs)(values.data(), values.size(), run, &lows_[first],
                                   &highs_[first]);
}

void Extremes::merge(const Extremes& other, std::size_t first) {
  for (std::size_t i = 0; i < other.size(); ++i) {
    lows_[first + i] = std::min(lows_[first + i], other.lows_[i]);
    highs_[first + i] = std::max(highs_[first + i], other.highs_[i]);
  }
}

bool Extremes::read(std::vector<Range>& ranges) const {
  ranges.resize(size());
  unsigned not_finite = 0;
  for (std::size_t i = 0; i < ranges.size(); ++i) {
    ranges[i] = (*this)[i];
    not_finite |= is_finite(ranges[i]) ? 0 : 1;
  }
  return not_finite == 0;
}

Range range_of(std::span<const float> values) {
  std::int32_t low = INT32_MAX;
  std::int32_t high = INT32_MIN;
  HWY_DYNAMIC_DISPATCH(widen_runs)(values.data(), values.size(), values.size(), &low, &high);
  return Extremes::range_between(low, high);
}

}  // namespace bitlathe
#endif
