#include "compute/activation_codes.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "codecs/codec.h"
#include "codecs/ranges.h"
#include "codecs/scaled.h"
#include "compute/integer_kernel.h"
#include "compute/reused_memory.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compute/activation_codes.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "core/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {
namespace {

/// The low byte of round((value - origin) * factor).
void round_to_bytes(const float* values, std::size_t count, float origin, float factor,
                    std::uint8_t* codes) {
  const DF df;
  const auto rounded = [&](VF value) HWY_ATTR {
    // Adding this leaves the nearest integer in the low bits.
    const VF sum = hn::MulAdd(hn::Sub(value, hn::Set(df, origin)), hn::Set(df, factor),
                              hn::Set(df, 0x1.8p23F));
    return hn::And(hn::BitCast(DI(), sum), hn::Set(DI(), 0xFF));
  };
  const auto two = [&](std::size_t i) HWY_ATTR {
    return hn::OrderedDemote2To(DS(), rounded(hn::LoadU(df, values + i)),
                                rounded(hn::LoadU(df, values + i + kLanes)));
  };
  const auto four = [&](std::size_t i) HWY_ATTR {
    hn::StoreU(hn::OrderedDemote2To(DB(), two(i), two(i + 2 * kLanes)), DB(), codes + i);
  };
  if (count >= 4 * kLanes) {
    for (std::size_t i = 0; i + 4 * kLanes < count; i += 4 * kLanes) four(i);
    four(count - 4 * kLanes);
    return;
  }
  const hn::Rebind<std::uint8_t, DI> narrow;
  for (std::size_t i = 0; i < count; i += kLanes) {
    const VI code = rounded(hn::LoadN(df, values + i, count - i));
    hn::StoreN(hn::DemoteTo(narrow, code), narrow, codes + i, count - i);
  }
}

}  // namespace
}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitlathe {

HWY_EXPORT(round_to_bytes);

ActivationCodes::ActivationCodes(const IntegerPanels& weights, std::size_t rows, int bits)
    : weights_(weights),
      bits_(bits),
      // For one row, mispredicting the ends of short runs costs more than a second part does.
      parts_((bits == 8 || rows == 1) && !weights.nibbles && !has_quad_products() ? 2 : 1),
      // An odd number of cache lines keeps a tile's rows out of each other's cache sets.
      stride_((divide_up(weights.inputs, 64) | 1) * 64),
      memory_(reused_tensor({rows * parts_, stride_}, DType::U8)),
      codes_(memory_.as_mut_slice<std::uint8_t>().data()),
      params_(std::make_unique_for_overwrite<SegmentParams[]>(rows * weights.segments)) {}

void ActivationCodes::quantize_row(std::size_t row, const float* values) {
  const float top = bits_ == 8 && !weights_.nibbles ? 255 : 127;
  for (std::size_t segment = 0; segment < weights_.segments; ++segment) {
    const std::size_t begin = segment * weights_.segment_inputs;
    const std::size_t count = std::min(weights_.segment_inputs, weights_.inputs - begin);
    const Range range = range_of({values + begin, count});
    const float width = weights_.nibbles ? largest_magnitude(range) : range.max - range.min;
    const bool finite = is_finite(range) && std::isfinite(width);
    const float scale = finite ? width / top : std::numeric_limits<float>::quiet_NaN();
    float origin = weights_.nibbles ? 0 : range.min;
    // Zero must be a level. After a GELU most values are next to it, and would all err alike. The
    // levels move by less than half a step, so that the extremes still round to the end codes.
    if (origin < 0 && range.max > 0 && std::isnormal(scale))
      origin -=
          scale * std::clamp(origin / scale - std::floor(origin / scale + 0.5F), -0.49F, 0.49F);
    params(row)[segment] = {scale, origin, 0, 0, 0};
    if (std::isnormal(scale)) {
      HWY_DYNAMIC_DISPATCH(round_to_bytes)
      (values + begin, count, origin, top / width, codes(row) + begin);
    } else {
      std::memset(codes(row) + begin, 0, count);
    }
  }
  finish_row(row);
}

void ActivationCodes::copy_row(std::size_t row, const std::uint8_t* codes, const TensorMeta& meta,
                               const ParamIndex& index, std::size_t source_row) {
  const ScaledFormat& format = *codec_of(meta.dtype()).scaled;
  const int shift = (weights_.nibbles ? INT8_MIN : 0) - format.lowest;
  // Flipping the sign bit of a two's complement code subtracts the lowest code from it.
  const auto mask = static_cast<std::uint8_t>((1 << format.bits) - 1);
  const auto flip = static_cast<std::uint8_t>(-format.lowest ^ (weights_.nibbles ? 0x80 : 0));
  std::transform(codes, codes + weights_.inputs, this->codes(row), [=](std::uint8_t code) {
    return static_cast<std::uint8_t>((code & mask) ^ flip);
  });

  for (std::size_t segment = 0; segment < weights_.segments; ++segment) {
    const CentredParams given(meta, index.at(source_row, segment * weights_.segment_inputs));
    params(row)[segment] = {given.scale, given.offset, shift + given.zero_point, 0, 0};
  }
  finish_row(row);
}

void ActivationCodes::finish_row(std::size_t row) {
  std::uint8_t* const first = codes(row);
  const std::size_t padded = weights_.steps * weights_.step_inputs();
  std::fill(first + weights_.inputs, first + padded, 0);

  if (weights_.shift != 0 || !weights_.zero_points.empty() || !weights_.offsets.empty()) {
    const int flip = weights_.nibbles ? 0x80 : 0;
    for (std::size_t segment = 0; segment < weights_.segments; ++segment) {
      const std::size_t begin = segment * weights_.segment_inputs;
      const int count =
          static_cast<int>(std::min(weights_.segment_inputs, weights_.inputs - begin));
      std::int32_t sum = -flip * count;
      for (int i = 0; i < count; ++i) sum += first[begin + i] ^ flip;
      SegmentParams& each = params(row)[segment];
      each.code_sum = sum;
      each.value_sum = static_cast<float>(double{each.scale} * (sum - each.zero_point * count) +
                                          double{each.offset} * count);
    }
  }
  if (parts_ == 1) return;
  std::uint8_t* const second = first + stride_;
  for (std::size_t i = 0; i < padded; ++i) {
    second[i] = first[i] & 15;
    first[i] >>= 4;
  }
}

}  // namespace bitlathe
#endif
