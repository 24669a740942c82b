#include "codecs/normal_float.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "codecs/normal_float.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "codecs/scaled-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {
namespace {

HWY_FLATTEN bool to_nf4(std::span<const float> values, const Scaling& scaling,
                        std::uint8_t* codes) {
  return encode_runs(values, scaling, codes, [](VF x, const LaneParams& params) HWY_ATTR {
    const VF unit = hn::Div(x, params.scale);
    VI code = hn::Zero(DI());
    HWY_UNROLL(15)
    for (std::size_t level = 0; level < 15; ++level) {
      const VF midpoint = hn::Set(DF(), (kNf4Levels[level] + kNf4Levels[level + 1]) / 2);
      code = hn::Sub(code, hn::BitCast(DI(), hn::VecFromMask(DF(), hn::Gt(unit, midpoint))));
    }
    return code;
  });
}

template <class D>
HWY_INLINE VF level_of(D d, VI code) {
  if constexpr (hn::MaxLanes(D()) == 16) {
    return hn::TableLookupLanes(hn::Load(d, kNf4Levels), hn::IndicesFromVec(d, code));
  } else if constexpr (hn::MaxLanes(D()) == 8) {
    return hn::TwoTablesLookupLanes(d, hn::Load(d, kNf4Levels), hn::Load(d, kNf4Levels + 8),
                                    hn::IndicesFromVec(d, code));
  } else {
    return hn::GatherIndex(d, kNf4Levels, code);
  }
}

HWY_FLATTEN void from_nf4(const std::uint8_t* codes, const Scaling& scaling,
                          std::span<float> values) {
  decode_runs(codes, scaling, values, [](VCode code, const LaneParams& params) HWY_ATTR {
    return hn::Mul(level_of(DF(), hn::PromoteTo(DI(), code)), params.scale);
  });
}

}  // namespace
}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitlathe {

HWY_EXPORT(to_nf4);
HWY_EXPORT(from_nf4);

bool encode_nf4(const ScaledFormat& /*format*/, std::span<const float> values,
                const Scaling& scaling, const CodeRule& /*rule*/, std::uint8_t* codes) {
  return HWY_DYNAMIC_DISPATCH(to_nf4)(values, scaling, codes);
}

void decode_nf4(const ScaledFormat& /*format*/, const std::uint8_t* codes, const Scaling& scaling,
                std::span<float> values) {
  HWY_DYNAMIC_DISPATCH(from_nf4)(codes, scaling, values);
}

}  // namespace bitlathe
#endif
