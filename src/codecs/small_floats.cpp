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

  /// What counted() is above a code, and by how many bits it is shifted.
  static constexpr int kShift = 7 - MantissaBits;
  static constexpr int kExcess = (128 - kBias + 23 - MantissaBits) << 7;

  /// The code of |x|, plus kExcess after the shift. Magnitudes above `limit`, and NaN, become it.
  static HWY_INLINE VI counted(VF x, VI limit) {
    const DI di;
    const VI magnitude = hn::Min(hn::BitCast(di, hn::Abs(x)), limit);
    const VI binade =
        hn::Max(hn::And(magnitude, hn::Set(di, 0x7F800000)), hn::Set(di, (128 - kBias) << 23));
    // Floats near this exact product are as far apart as codes in the binade, so the sum is
    // rounded. Its upper half has the binade's exponent, and its lower half the count of such
    // steps.
    const VF sum = hn::MulAdd(hn::BitCast(DF(), binade), hn::Set(DF(), 1 << (23 - MantissaBits)),
                              hn::BitCast(DF(), magnitude));
    return hn::WidenMulPairwiseAdd(di, hn::BitCast(DS(), sum),
                                   hn::BitCast(DS(), hn::Set(di, 1 << 16 | 1 << kShift)));
  }

  template <class V>
  static HWY_INLINE V magnitude_code(V count) {
    return hn::ShiftRight<kShift>(hn::Sub(count, hn::Set(hn::DFromV<V>(), kExcess)));
  }

  static HWY_INLINE VI encode(VF x, VI limit) {
    return hn::OrAnd(magnitude_code(counted(x, limit)),
                     hn::ShiftRight<32 - kBits>(hn::BitCast(DI(), x)),
                     hn::Set(DI(), kMagnitude + 1));
  }

  /// Four vectors at once, which lets the last steps work on narrower lanes.
  static HWY_INLINE VB encode_four(const VF (&x)[4], VI limit) {
    const auto magnitudes = [&](VF a, VF b) HWY_ATTR {
      return magnitude_code(narrow_pair(DS(), counted(a, limit), counted(b, limit)));
    };
    // Narrowing saturates, and so keeps the sign.
    const auto signs = [](VF a, VF b) HWY_ATTR {
      return narrow_pair(DS(), hn::BitCast(DI(), a), hn::BitCast(DI(), b));
    };
    const VB sign = hn::BitCast(
        DB(), narrow_pair(hn::RebindToSigned<DB>(), signs(x[0], x[1]), signs(x[2], x[3])));
    return in_order(hn::OrAnd(narrow_pair(DB(), magnitudes(x[0], x[1]), magnitudes(x[2], x[3])),
                              hn::ShiftRight<8 - kBits>(sign), hn::Set(DB(), kMagnitude + 1)));
  }

  /// With its fields moved to those of an f16, a code is off by a power of two alone.
  template <class D, class V>
  static HWY_INLINE hn::Vec<D> as_halves(D d, V codes) {
    constexpr int kFields = kMagnitude << (10 - MantissaBits);
    auto half = hn::ShiftLeft<16 - kBits>(hn::PromoteTo(d, codes));
    if constexpr (kHasInfinity) return half;
    half = hn::And(hn::ShiftRight<5 - ExponentBits>(half), hn::Set(d, INT16_MIN | kFields));
    if constexpr (!kHasNan) return half;
    const auto fields = hn::Set(d, kFields);
    return hn::Or(half, hn::VecFromMask(d, hn::Eq(hn::And(half, fields), fields)));
  }

  static constexpr float kHalvesFactor = 1 << (15 - kBias);
};

template <class Work>
HWY_INLINE auto with_layout(const ScaledFormat& format, Work work) {
  if (format.exponent_bits == 5) return work(SmallFloat<5, 2>());
  if (format.exponent_bits == 4) return work(SmallFloat<4, 3>());
  return work(SmallFloat<2, 1>());
}

HWY_FLATTEN bool to_small_floats(const ScaledFormat& format, std::span<const float> values,
                                 const Scaling& scaling, std::uint8_t* codes) {
  const VI limit = hn::Set(DI(), std::bit_cast<std::int32_t>(format.largest));
  return with_layout(format, [&]<class Layout>(Layout) HWY_ATTR {
    return encode_runs(values, scaling, codes, [&](VF x, const LaneParams& params) HWY_ATTR {
      // Adding the zero point, as ONNX does, turns -0 into 0.
      return Layout::encode(hn::Add(hn::Div(x, params.scale), hn::Zero(DF())), limit);
    });
  });
}

HWY_FLATTEN void from_small_floats(const ScaledFormat& format, const std::uint8_t* codes,
                                   const Scaling& scaling, std::span<float> values) {
  with_layout(format, [&]<class Layout>(Layout) HWY_ATTR {
    const DF d;
    const hn::Half<DS> half;
    const VF factor = hn::Set(d, Layout::kHalvesFactor);
    const auto widened = [](auto halves)
                             HWY_ATTR { return widen_f16_lanes(hn::BitCast(DHalf(), halves)); };
    const auto decode = [&](std::size_t i, std::size_t end, auto params_at) HWY_ATTR {
      // The factor goes into the scale, unless that overflows.
      for (; i + 2 * kLanes <= end; i += 2 * kLanes) {
        const VF low = hn::Mul(params_at(i, kLanes).scale, factor);
        const VF high = hn::Mul(params_at(i + kLanes, kLanes).scale, factor);
        if (!hn::AllTrue(d, hn::Lt(hn::Max(low, high), hn::Inf(d)))) break;
        const VS both = Layout::as_halves(DS(), hn::LoadU(hn::Half<DB>(), codes + i));
        hn::StoreU(hn::Mul(widened(hn::LowerHalf(half, both)), low), d, &values[i]);
        hn::StoreU(hn::Mul(widened(hn::UpperHalf(half, both)), high), d, &values[i + kLanes]);
      }
      store_values(i, end, values.data(), [&](std::size_t at, std::size_t n) HWY_ATTR {
        const VF wide = widened(Layout::as_halves(half, hn::LoadN(DCode(), codes + at, n)));
        return hn::Mul(hn::Mul(wide, factor), params_at(at, n).scale);
      });
    };
    for_each_run(values.size(), scaling, decode);
  });
}

HWY_FLATTEN void cast_to_small_floats(const ScaledFormat& format, std::span<const float> values,
                                      std::uint8_t* codes) {
  with_layout(format, [&]<class Layout>(Layout) HWY_ATTR {
    const DF d;
    // The code after the largest number is the one for overflow.
    const float overflow = format.largest + (Layout::kHasNan ? format.widest_gap : 0);
    const VI limit = hn::Set(DI(), std::bit_cast<std::int32_t>(overflow));
    std::size_t i = 0;
    for (; i + 4 * kLanes <= values.size(); i += 4 * kLanes) {
      const VF x[4] = {hn::LoadU(d, &values[i]), hn::LoadU(d, &values[i + kLanes]),
                       hn::LoadU(d, &values[i + 2 * kLanes]),
                       hn::LoadU(d, &values[i + 3 * kLanes])};
      // Where overflow is infinity, NaN needs a bit more, which the slower loop below adds.
      if (Layout::kHasInfinity &&
          !hn::AllFalse(d, hn::Or(hn::IsEitherNaN(x[0], x[1]), hn::IsEitherNaN(x[2], x[3])))) {
        break;
      }
      prefetch_ahead(&values[i]);
      hn::StoreU(Layout::encode_four(x, limit), DB(), codes + i);
    }
    for (; i < values.size(); i += kLanes) {
      const std::size_t n = std::min(kLanes, values.size() - i);
      const VF x = hn::LoadN(d, &values[i], n);
      const VI code =
          hn::OrAnd(Layout::encode(x, limit), hn::BitCast(DI(), hn::VecFromMask(d, hn::IsNaN(x))),
                    hn::Set(DI(), Layout::kHasInfinity ? 2 : 0));
      hn::StoreN(hn::DemoteTo(DCode(), code), DCode(), codes + i, n);
    }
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
