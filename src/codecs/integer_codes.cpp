#include "codecs/integer_codes.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codecs/integer_codes.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "codecs/scaled-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {
namespace {

/// Floats near this are 1 apart. Adding it rounds ties to even, and leaves the integer in the low
/// bits of the sum.
constexpr float kRounder = 0x1.8p23F;

HWY_FLATTEN bool to_integers(const ScaledFormat& format, std::span<const float> values,
                             const Scaling& scaling, const CodeRule& rule, std::uint8_t* codes) {
  const DF d;
  const VF rounder = hn::Set(d, kRounder);
  const VF lowest = hn::Set(d, kRounder + static_cast<float>(rule.lowest));
  const VF highest = hn::Set(d, kRounder + static_cast<float>(rule.highest));
  const VI mask = hn::Set(DI(), (1 << format.bits) - 1);
  const auto finish = [&](VF rounded, VI zero_point) HWY_ATTR {
    const VF code = hn::Add(rounded, hn::ConvertTo(d, zero_point));
    return hn::And(hn::BitCast(DI(), hn::Clamp(code, lowest, highest)), mask);
  };
  if (rule.rounding == Rounding::TiesToEven && scaling.offsets == nullptr) {
    return encode_runs(values, scaling, codes, [&](VF x, const LaneParams& params) HWY_ATTR {
      return finish(hn::Add(hn::Div(x, params.scale), rounder), params.zero_point);
    });
  }
  // A tie that went down moves up if it is above the first bound, and the reverse with the second.
  const bool away = rule.rounding == Rounding::TiesAwayFromZero;
  const float unless_away = rule.rounding == Rounding::TiesUpward ? -INFINITY : INFINITY;
  const VF up_above = hn::Set(d, away ? 0 : unless_away);
  const VF down_below = hn::Set(d, away ? 0 : -INFINITY);
  return encode_runs(values, scaling, codes, [&](VF x, const LaneParams& params) HWY_ATTR {
    const VF exact = hn::Div(hn::Sub(x, params.offset), params.scale);
    const VF even = hn::Add(exact, rounder);
    const VF rest = hn::Sub(exact, hn::Sub(even, rounder));
    const auto up = hn::And(hn::Eq(rest, hn::Set(d, 0.5F)), hn::Gt(exact, up_above));
    const auto down = hn::And(hn::Eq(rest, hn::Set(d, -0.5F)), hn::Lt(exact, down_below));
    const VF move = hn::IfThenElseZero(hn::Or(up, down), hn::Add(rest, rest));
    return finish(hn::Add(even, move), params.zero_point);
  });
}

HWY_INLINE VF signed_bytes(VCode codes) {
  return hn::ConvertTo(DF(), hn::PromoteTo(DI(), hn::BitCast(hn::RebindToSigned<DCode>(), codes)));
}

HWY_FLATTEN void from_integers(const ScaledFormat& format, const std::uint8_t* codes,
                               const Scaling& scaling, std::span<float> values) {
  if (format.lowest == INT8_MIN && scaling.zero_points == nullptr && scaling.offsets == nullptr) {
    decode_runs(codes, scaling, values, [](VCode code, const LaneParams& params) HWY_ATTR {
      return hn::Mul(signed_bytes(code), params.scale);
    });
    return;
  }
  // Flipping the sign bit of a signed code gives its distance from the lowest.
  const VI sign_bit = hn::Set(DI(), -format.lowest);
  const auto scaled = [&](VCode code, const LaneParams& params) HWY_ATTR {
    const VI steps =
        hn::Sub(hn::Xor(hn::PromoteTo(DI(), code), sign_bit), hn::Add(params.zero_point, sign_bit));
    return hn::Mul(hn::ConvertTo(DF(), steps), params.scale);
  };
  if (scaling.offsets == nullptr) {
    decode_runs(codes, scaling, values, scaled);
    return;
  }
  decode_runs(codes, scaling, values, [&](VCode code, const LaneParams& params) HWY_ATTR {
    return hn::Add(scaled(code, params), params.offset);
  });
}

HWY_FLATTEN bool to_thresholded(std::span<const float> values, const Scaling& scaling,
                                std::uint8_t* codes) {
  const hn::Repartition<double, DF> wide;
  const hn::Half<DI> narrow;
  const auto round = [&](auto x, auto threshold) HWY_ATTR {
    const auto limit = hn::Set(wide, 127);
    const auto exact = hn::Clamp(hn::Mul(hn::Div(x, threshold), limit), hn::Neg(limit), limit);
    return hn::DemoteTo(narrow, hn::Floor(hn::Add(exact, hn::Set(wide, 0.5))));
  };
  return encode_runs(values, scaling, codes, [&](VF x, const LaneParams& params) HWY_ATTR {
    const VF threshold =
        hn::IfThenElse(hn::Eq(params.scale, hn::Zero(DF())), hn::Inf(DF()), params.scale);
    const auto low = round(hn::PromoteLowerTo(wide, x), hn::PromoteLowerTo(wide, threshold));
    const auto high = round(hn::PromoteUpperTo(wide, x), hn::PromoteUpperTo(wide, threshold));
    return hn::And(hn::Combine(DI(), high, low), hn::Set(DI(), 0xFF));
  });
}

HWY_FLATTEN void from_thresholded(const std::uint8_t* codes, const Scaling& scaling,
                                  std::span<float> values) {
  decode_runs(codes, scaling, values, [](VCode code, const LaneParams& params) HWY_ATTR {
    return hn::Mul(hn::Div(signed_bytes(code), hn::Set(DF(), 127)), params.scale);
  });
}

}  // namespace
}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitlathe {

HWY_EXPORT(to_integers);
HWY_EXPORT(from_integers);
HWY_EXPORT(to_thresholded);
HWY_EXPORT(from_thresholded);

bool encode_integers(const ScaledFormat& format, std::span<const float> values,
                     const Scaling& scaling, const CodeRule& rule, std::uint8_t* codes) {
  return HWY_DYNAMIC_DISPATCH(to_integers)(format, values, scaling, rule, codes);
}

void decode_integers(const ScaledFormat& format, const std::uint8_t* codes, const Scaling& scaling,
                     std::span<float> values) {
  HWY_DYNAMIC_DISPATCH(from_integers)(format, codes, scaling, values);
}

bool encode_by_threshold(const ScaledFormat& /*format*/, std::span<const float> values,
                         const Scaling& scaling, const CodeRule& /*rule*/, std::uint8_t* codes) {
  return HWY_DYNAMIC_DISPATCH(to_thresholded)(values, scaling, codes);
}

void decode_by_threshold(const ScaledFormat& /*format*/, const std::uint8_t* codes,
                         const Scaling& scaling, std::span<float> values) {
  HWY_DYNAMIC_DISPATCH(from_thresholded)(codes, scaling, values);
}

}  // namespace bitlathe
#endif
