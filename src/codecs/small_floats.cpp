#include "codecs/small_floats.h"

#include <bit>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codecs/small_floats.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "codecs/halves-inl.h"
#include "codecs/scaled-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {
namespace {

template <int ExponentBits, int MantissaBits>
struct SmallFloat {
  static constexpr int kBits = 1 + ExponentBits + MantissaBits;
  static constexpr int kBias = (1 << (ExponentBits - 1)) - 1;
  static constexpr int kMagnitude = (1 << (kBits - 1)) - 1;
  static constexpr bool kHasInfinity = ExponentBits == 5;
  static constexpr bool kHasNan = kBits == 8;

  /// Magnitudes above `limit`, and NaN, give the code of `limit`.
  static HWY_INLINE VI encode(VF x, VI limit) {
    const DI di;
    constexpr int kDropped = 23 - MantissaBits;
    constexpr int kSmallestNormal = (128 - kBias) << 23;
    const VI bits = hn::BitCast(di, x);
    const VI magnitude = hn::Min(hn::And(bits, hn::Set(di, 0x7FFFFFFF)), limit);
    const VI binade =
        hn::Max(hn::And(magnitude, hn::Set(di, 0x7F800000)), hn::Set(di, kSmallestNormal));
    // Floats near the rounder are as far apart as codes in this binade, so adding it rounds, and
    // leaves a count of such steps in the low bits.
    const VI rounder = hn::Add(binade, hn::Set(di, kDropped << 23));
    const VF sum = hn::Add(hn::BitCast(DF(), magnitude), hn::BitCast(DF(), rounder));
    const VI code =
        hn::Add(hn::Sub(hn::BitCast(di, sum), rounder),
                hn::ShiftRight<kDropped>(hn::Sub(binade, hn::Set(di, kSmallestNormal))));
    return hn::OrAnd(code, hn::ShiftRight<32 - kBits>(bits), hn::Set(di, kMagnitude + 1));
  }

  /// With its fields moved to those of an f16, a code is off by a power of two alone.
  static HWY_INLINE VF decode(VCode code) {
    const hn::RebindToSigned<DHalf> d;
    constexpr int kFields = kMagnitude << (10 - MantissaBits);
    auto half = hn::ShiftLeft<16 - kBits>(hn::PromoteTo(d, code));
    if constexpr (kHasInfinity) return widen_f16_lanes(hn::BitCast(DHalf(), half));
    half = hn::And(hn::ShiftRight<5 - ExponentBits>(half), hn::Set(d, INT16_MIN | kFields));
    if constexpr (kHasNan) {
      const auto fields = hn::Set(d, kFields);
      half = hn::Or(half, hn::VecFromMask(d, hn::Eq(hn::And(half, fields), fields)));
    }
    return hn::Mul(widen_f16_lanes(hn::BitCast(DHalf(), half)), hn::Set(DF(), 1 << (15 - kBias)));
  }
};

template <class Work>
HWY_INLINE auto with_layout(const ScaledFormat& format, Work work) {
  if (format.exponent_bits == 5) return work(SmallFloat<5, 2>());
  if (format.exponent_bits == 4) return work(SmallFloat<4, 3>());
  return work(SmallFloat<2, 1>());
}

bool to_small_floats(const ScaledFormat& format, std::span<const float> values,
                     const Scaling& scaling, std::uint8_t* codes) {
  const VI limit = hn::Set(DI(), std::bit_cast<std::int32_t>(format.largest));
  return with_layout(format, [&]<class Layout>(Layout) HWY_ATTR {
    return encode_runs(values, scaling, codes, [&](VF x, const LaneParams& params) HWY_ATTR {
      // Adding the zero point, as ONNX does, turns -0 into 0.
      return Layout::encode(hn::Add(hn::Div(x, params.scale), hn::Zero(DF())), limit);
    });
  });
}

void from_small_floats(const ScaledFormat& format, const std::uint8_t* codes,
                       const Scaling& scaling, std::span<float> values) {
  with_layout(format, [&]<class Layout>(Layout) HWY_ATTR {
    decode_runs(codes, scaling, values, [](VCode code, const LaneParams& params) HWY_ATTR {
      return hn::Mul(Layout::decode(code), params.scale);
    });
  });
}

void cast_to_small_floats(const ScaledFormat& format, std::span<const float> values,
                          std::uint8_t* codes) {
  with_layout(format, [&]<class Layout>(Layout) HWY_ATTR {
    // The code after the largest number is the one for overflow.
    const float overflow = format.largest + (Layout::kHasNan ? format.widest_gap : 0);
    const VI limit = hn::Set(DI(), std::bit_cast<std::int32_t>(overflow));
    store_codes(0, values.size(), codes, [&](std::size_t i, std::size_t n) HWY_ATTR {
      const VF x = hn::LoadN(DF(), values.data() + i, n);
      const VI code = Layout::encode(x, limit);
      if constexpr (!Layout::kHasInfinity) return code;
      return hn::OrAnd(code, hn::BitCast(DI(), hn::VecFromMask(DF(), hn::IsNaN(x))),
                       hn::Set(DI(), 2));
    });
  });
}

}  // namespace
}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitlathe {

HWY_EXPORT(to_small_floats);
HWY_EXPORT(from_small_floats);
HWY_EXPORT(cast_to_small_floats);

bool encode_small_floats(const ScaledFormat& format, std::span<const float> values,
                         const Scaling& scaling, const CodeRule& /*rule*/, std::uint8_t* codes) {
  return HWY_DYNAMIC_DISPATCH(to_small_floats)(format, values, scaling, codes);
}

void decode_small_floats(const ScaledFormat& format, const std::uint8_t* codes,
                         const Scaling& scaling, std::span<float> values) {
  HWY_DYNAMIC_DISPATCH(from_small_floats)(format, codes, scaling, values);
}

void narrow_to_small_floats(const ScaledFormat& format, std::span<const float> values,
                            std::uint8_t* codes) {
  HWY_DYNAMIC_DISPATCH(cast_to_small_floats)(format, values, codes);
}

}  // namespace bitlathe
#endif
