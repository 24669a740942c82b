#include "statistics/counting.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "statistics/counting.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "core/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {
namespace {

DeviationSums add_deviations(const float* values, std::size_t count, float pivot) {
  // Value i goes to running sum i % kSums whatever the vector width.
  using Wide = hn::ScalableTag<double>;
  constexpr std::size_t kSums = 16;
  constexpr std::size_t kWidth = kLanes / 2;
  const Wide d;
  hn::Vec<Wide> sums[2][kSums / kWidth];
  for (auto& sum : sums) std::ranges::fill(sum, hn::Zero(d));
  const std::size_t whole = count / kSums * kSums;
  for (std::size_t i = 0; i < whole; i += kSums) {
    for (std::size_t v = 0; v < kSums / kWidth; ++v) {
      const auto narrow = hn::LoadU(hn::Rebind<float, Wide>(), values + i + v * kWidth);
      const auto deviation = hn::Sub(hn::PromoteTo(d, narrow), hn::Set(d, pivot));
      sums[0][v] = hn::Add(sums[0][v], deviation);
      sums[1][v] = hn::Add(sums[1][v], hn::Mul(deviation, deviation));
    }
  }
  double lanes[2][kSums];
  for (std::size_t v = 0; v < kSums / kWidth; ++v) {
    hn::StoreU(sums[0][v], d, lanes[0] + v * kWidth);
    hn::StoreU(sums[1][v], d, lanes[1] + v * kWidth);
  }
  DeviationSums total = {0, 0};
  for (std::size_t i = 0; i < kSums; ++i) {
    const double deviation = whole + i < count ? double{values[whole + i]} - pivot : 0;
    total.sum += lanes[0][i] + deviation;
    total.squares += lanes[1][i] + deviation * deviation;
  }
  return total;
}

std::size_t add_to_cells(const float* values, std::size_t count, float scale, std::uint64_t* cells,
                         std::size_t cell_count) {
  const DF d;
  const DI di;
  constexpr std::size_t kBatch = 512;
  HWY_ALIGN std::int32_t found[kBatch];
  // Zeros are spread over the first cells and taken back at the end, because counting in one cell
  // over and over would wait on each count before.
  const VI spread = hn::Iota(di, 0);
  const VI wrap = hn::Set(di, static_cast<std::int32_t>(cell_count - 1));
  VI zeros = hn::Zero(di);
  const auto cell_of = [&](VF x) HWY_ATTR {
    const VI cell = hn::ConvertInRangeTo(di, hn::Floor(hn::Mul(x, hn::Set(d, scale))));
    // A negative value whose product underflows still lies below zero.
    const VI below = hn::BroadcastSignBit(hn::BitCast(di, x));
    const VI floored = hn::Min(cell, hn::Or(below, hn::Set(di, INT32_MAX)));
    const auto is_zero = hn::RebindMask(di, hn::Eq(x, hn::Zero(d)));
    zeros = hn::Sub(zeros, hn::VecFromMask(di, is_zero));
    return hn::IfThenElse(is_zero, spread, hn::And(floored, wrap));
  };
  for (std::size_t start = 0; start < count; start += kBatch) {
    const std::size_t length = std::min(kBatch, count - start);
    std::size_t i = 0;
    for (; i + kLanes <= length; i += kLanes) {
      hn::Store(cell_of(hn::LoadU(d, values + start + i)), di, found + i);
    }
    if (i < length) {
      hn::Store(cell_of(hn::LoadNOr(hn::Set(d, 1 / scale), d, values + start + i, length - i)), di,
                found + i);
    }
    HWY_UNROLL(8)
    for (std::size_t j = 0; j < length; ++j) ++cells[static_cast<std::uint32_t>(found[j])];
  }
  hn::Store(zeros, di, found);
  for (std::size_t lane = 0; lane < kLanes; ++lane) cells[lane] -= found[lane];
  return hn::ReduceSum(di, zeros);
}

}  // namespace
}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitlathe {

HWY_EXPORT(add_deviations);
HWY_EXPORT(add_to_cells);

DeviationSums sum_deviations(std::span<const float> values, float pivot) {
  return HWY_DYNAMIC_DISPATCH(add_deviations)(values.data(), values.size(), pivot);
}

std::size_t count_in_cells(std::span<const float> values, float scale,
                           std::span<std::uint64_t> cells) {
  return HWY_DYNAMIC_DISPATCH(add_to_cells)(values.data(), values.size(), scale, cells.data(),
                                            cells.size());
}

}  // namespace bitlathe
#endif
