#include "codecs/floats.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codecs/floats.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "codecs/halves-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {
namespace {

constexpr std::int32_t kMagnitudeBits = 0x7FFFFFFF;

/// Applies `convert` to each vector of `count` unaligned elements.
template <class DIn, class DOut, class Convert>
HWY_INLINE void convert_all(DIn d_in, DOut /*d_out*/, const void* in, std::size_t count, void* out,
                            Convert convert) {
  const hn::Repartition<std::uint8_t, DIn> bytes_in;
  const hn::Repartition<std::uint8_t, DOut> bytes_out;
  constexpr std::size_t kInSize = sizeof(hn::TFromD<DIn>);
  constexpr std::size_t kOutSize = sizeof(hn::TFromD<DOut>);
  const auto* from = static_cast<const std::uint8_t*>(in);
  auto* to = static_cast<std::uint8_t*>(out);
  std::size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const auto source = hn::BitCast(d_in, hn::LoadU(bytes_in, from + i * kInSize));
    hn::StoreU(hn::BitCast(bytes_out, convert(source)), bytes_out, to + i * kOutSize);
  }
  if (const std::size_t rest = count - i; rest != 0) {
    const auto source = hn::BitCast(d_in, hn::LoadN(bytes_in, from + i * kInSize, rest * kInSize));
    hn::StoreN(hn::BitCast(bytes_out, convert(source)), bytes_out, to + i * kOutSize,
               rest * kOutSize);
  }
}

void narrow_to_f16(const float* in, std::size_t count, std::byte* out) {
  const auto narrowed = [](VF x) HWY_ATTR {
    return hn::BitCast(DHalf(), hn::DemoteTo(hn::Rebind<hwy::float16_t, DF>(), x));
  };
  // With whole vectors stored, twice as many lines are on their way from memory at a time.
  std::size_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    const auto both = hn::Combine(hn::Twice<DHalf>(), narrowed(hn::LoadU(DF(), in + i + kLanes)),
                                  narrowed(hn::LoadU(DF(), in + i)));
    hn::StoreU(hn::BitCast(DB(), both), DB(), reinterpret_cast<std::uint8_t*>(out + 2 * i));
  }
  convert_all(DF(), DHalf(), in + i, count - i, out + 2 * i, narrowed);
}

void widen_f16(const std::byte* in, std::size_t count, float* out) {
  convert_all(DHalf(), DF(), in, count, out,
              [](VHalf bits) HWY_ATTR { return widen_f16_lanes(bits); });
}

// With integers, because DemoteTo does not promise how it rounds to bf16.
void narrow_to_bf16(const float* in, std::size_t count, std::byte* out) {
  const DI di;
  const auto rounded = [&](VF x) HWY_ATTR {
    const VI bits = hn::BitCast(di, x);
    const VI odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(di, 1));
    return hn::Add(bits, hn::Add(odd, hn::Set(di, 0x7FFF)));
  };
  // Two vectors at a time, as far as there is no NaN, which rounding could turn into a number.
  std::size_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    const VF low = hn::LoadU(DF(), in + i);
    const VF high = hn::LoadU(DF(), in + i + kLanes);
    if (!hn::AllFalse(DF(), hn::IsEitherNaN(low, high))) break;
    // This loop is too long for the processor to read far enough ahead by itself.
    __builtin_prefetch(in + i + 512);
    const VS both = hn::OrderedDemote2To(DS(), hn::ShiftRight<16>(rounded(low)),
                                         hn::ShiftRight<16>(rounded(high)));
    hn::StoreU(hn::BitCast(DB(), both), DB(), reinterpret_cast<std::uint8_t*>(out + 2 * i));
  }
  convert_all(DF(), DHalf(), in + i, count - i, out + 2 * i, [&](VF x) HWY_ATTR {
    const VI quiet_nan = hn::Or(hn::BitCast(di, x), hn::Set(di, 0x00400000));
    const VI chosen = hn::IfThenElse(hn::RebindMask(di, hn::IsNaN(x)), quiet_nan, rounded(x));
    return hn::BitCast(DHalf(),
                       hn::DemoteTo(hn::Rebind<std::int16_t, DF>(), hn::ShiftRight<16>(chosen)));
  });
}

void widen_bf16(const std::byte* in, std::size_t count, float* out) {
  convert_all(DHalf(), DF(), in, count, out, [](VHalf bits) HWY_ATTR {
    return hn::BitCast(DF(), hn::ShiftLeft<16>(hn::PromoteTo(DI(), bits)));
  });
}

// As integers, magnitudes keep their order and NaN comes above infinity.
std::int32_t largest_magnitude_bits(const float* values, std::size_t count) {
  const DI di;
  const auto magnitude = [&](VF x) HWY_ATTR {
    return hn::And(hn::BitCast(di, x), hn::Set(di, kMagnitudeBits));
  };
  VI largest = hn::Zero(di);
  std::size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    largest = hn::Max(largest, magnitude(hn::LoadU(DF(), values + i)));
  }
  return hn::ReduceMax(di, hn::Max(largest, magnitude(hn::LoadN(DF(), values + i, count - i))));
}

}  // namespace
}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitlathe {

HWY_EXPORT(narrow_to_f16);
HWY_EXPORT(narrow_to_bf16);
HWY_EXPORT(widen_f16);
HWY_EXPORT(widen_bf16);
HWY_EXPORT(largest_magnitude_bits);

void encode_f64(const EncodeInput& input, std::byte* out) {
  for (const double value : input.values) {
    std::memcpy(out, &value, sizeof value);
    out += sizeof value;
  }
}

void encode_f32(const EncodeInput& input, std::byte* out) {
  std::ranges::copy(std::as_bytes(input.values), out);
}

void encode_f16(const EncodeInput& input, std::byte* out) {
  HWY_DYNAMIC_DISPATCH(narrow_to_f16)(input.values.data(), input.values.size(), out);
}

void encode_bf16(const EncodeInput& input, std::byte* out) {
  HWY_DYNAMIC_DISPATCH(narrow_to_bf16)(input.values.data(), input.values.size(), out);
}

void decode_f64(const std::byte* in, std::span<float> out) {
  for (float& value : out) {
    double wide = 0;
    std::memcpy(&wide, in, sizeof wide);
    value = static_cast<float>(wide);
    in += sizeof wide;
  }
}

void decode_f32(const std::byte* in, std::span<float> out) {
  std::copy_n(in, out.size_bytes(), std::as_writable_bytes(out).data());
}

void decode_f16(const std::byte* in, std::span<float> out) {
  HWY_DYNAMIC_DISPATCH(widen_f16)(in, out.size(), out.data());
}

void decode_bf16(const std::byte* in, std::span<float> out) {
  HWY_DYNAMIC_DISPATCH(widen_bf16)(in, out.size(), out.data());
}

std::optional<std::size_t> find_unencodable(std::span<const float> values, float largest) {
  const std::int32_t found =
      HWY_DYNAMIC_DISPATCH(largest_magnitude_bits)(values.data(), values.size());
  if (found <= std::bit_cast<std::int32_t>(largest)) return std::nullopt;
  const auto fits = [&](float value) { return std::abs(value) <= largest; };
  return std::ranges::find_if_not(values, fits) - values.begin();
}

}  // namespace bitlathe
#endif
