#include "codecs/scales.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "codecs/ranges.h"
#include "codecs/small_floats.h"
#include "core/fail.h"

namespace bitlathe {
namespace {

constexpr float kSmallestPowerOfTwo = 0x1p-127F;
constexpr float kSmallestE4M3 = 0x1p-9F;

float binade_of(float magnitude) {
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(magnitude) & 0x7F800000U);
}

float nearest_e4m3(float magnitude) {
  // Floats near the rounder are as far apart as E4M3's numbers are here.
  const float limited = std::min(magnitude, kE4M3.largest);
  const float rounder = std::max(binade_of(limited), 0x1p-6F) * 0x1p20F;
  return (limited + rounder) - rounder;
}

/// 1 in place of 0, and no more than keeps `steps` of it past `from` finite.
float usable(float scale, float steps, float from = 0) {
  if (scale == 0) return 1;
  if (std::isfinite(from + steps * scale)) return scale;
  return std::min(scale, FLT_MAX / steps) * (1 - 0x1p-21F);
}

float affine_scale(Range range, const CodeRule& rule, std::int32_t& zero_point) {
  const auto steps = static_cast<float>(rule.highest - rule.lowest);
  const float low = std::min(range.min, 0.0F);
  const float high = std::max(range.max, 0.0F);
  float scale = std::isfinite(high - low) ? (high - low) / steps : high / steps - low / steps;
  if (scale == 0) scale = 1;
  const float below_zero = (std::min(-low / scale, steps) + 0x1p23F) - 0x1p23F;
  zero_point = rule.lowest + static_cast<std::int32_t>(below_zero);
  return usable(scale, std::max(below_zero, steps - below_zero));
}

float offset_scale(Range range, const CodeRule& rule) {
  if (!std::isfinite(range.max - range.min)) {
    fail(ErrorCode::OutOfRange,
         "the range from {} to {} is wider than f32 can count from an offset; use a symmetric or "
         "affine scheme",
         range.min, range.max);
  }
  const auto steps = static_cast<float>(rule.highest - rule.lowest);
  return usable((range.max - range.min) / steps, steps, range.min);
}

}  // namespace

const ScaledFormat& scaled_format_of(const Scheme& scheme) {
  scheme.validate();
  const Codec& codec = codec_of(scheme.dtype);
  if (codec.scaled == nullptr) {
    fail(ErrorCode::UnexpectedQuantizationParams,
         "{} keeps no parameters beside its codes; types such as int8 and fp8_e4m3 do", codec.name);
  }
  return *codec.scaled;
}

CodeRule code_rule_of(const Scheme& scheme) {
  const ScaledFormat& format = scaled_format_of(scheme);
  if (!format.is_integer()) return {};
  const int codes = 1 << (scheme.bits != 0 ? scheme.bits : format.bits);
  const int lowest = format.lowest < 0 ? -codes / 2 : 0;
  return {lowest + (scheme.mapping == Mapping::Symmetric ? 1 : 0), lowest + codes - 1,
          scheme.rounding};
}

int code_bits(const Codec& codec) {
  if (codec.scaled != nullptr) return codec.scaled->bits;
  // A block's scales take at most one bit for each value.
  const std::size_t scale_bit = codec.kind == CodecKind::Block ? 1 : 0;
  // Three levels in less than two bits are still those of a 2-bit code.
  return std::max(2, static_cast<int>((8 * codec.block_bytes - scale_bit) / codec.block_values));
}

std::vector<float> levels_of(const Scheme& scheme, const QuantizationParams& params) {
  const ScaledFormat& format = scaled_format_of(scheme);
  const CodeRule rule = code_rule_of(scheme);
  const int all = 1 << format.bits;
  std::vector<std::uint8_t> codes(format.is_integer() ? rule.highest - rule.lowest + 1 : all);
  int code = rule.lowest;
  for (std::uint8_t& field : codes) field = static_cast<std::uint8_t>(code++ & (all - 1));
  std::vector<float> levels(codes.size());
  const float scale = params.scales[0] / params.scale_divisor;
  format.decode(format, codes.data(),
                {&scale, params.zero_points.empty() ? nullptr : params.zero_points.data(),
                 params.offsets.empty() ? nullptr : params.offsets.data(), codes.size()},
                levels);
  std::erase_if(levels, [](float level) { return !std::isfinite(level); });
  if (!format.is_integer()) std::ranges::sort(levels);
  levels.erase(std::unique(levels.begin(), levels.end()), levels.end());
  return levels;
}

ScaleChooser::ScaleChooser(const Scheme& scheme, float largest)
    : scheme_(scheme), format_(&scaled_format_of(scheme)), rule_(code_rule_of(scheme)) {
  if (format_->scale_kind == ScaleKind::Fp8 && largest != 0) {
    divisor_ = std::min(kE4M3.largest * format_->largest / largest, 0x1p127F);
    while (!std::isfinite(kE4M3.largest / divisor_ * format_->largest)) {
      divisor_ = std::nextafter(divisor_, 1.0F);
    }
  }
}

QuantizationParams ScaleChooser::blank(std::size_t count) const {
  QuantizationParams params = {.scales = std::vector<float>(count, 1),
                               .granularity = scheme_.granularity,
                               .scale_divisor = divisor_};
  const bool symmetric = scheme_.mapping == Mapping::Symmetric;
  const int zero_point = symmetric ? std::midpoint(rule_.lowest, rule_.highest) : rule_.lowest;
  if (zero_point != 0 || scheme_.mapping == Mapping::Affine) {
    params.zero_points.assign(count, zero_point);
  }
  if (scheme_.mapping == Mapping::Offset) params.offsets.resize(count);
  return params;
}

void ScaleChooser::choose(std::span<const Range> ranges, QuantizationParams& params,
                          std::size_t first) const {
  const auto fill = [&](auto scale_of) {
    for (std::size_t i = 0; i < ranges.size(); ++i) {
      params.scales[first + i] = scale_of(ranges[i], first + i);
    }
  };
  const float top = format_->is_integer() ? static_cast<float>(rule_.highest - rule_.lowest) / 2
                                          : format_->largest;
  if (scheme_.mapping == Mapping::Affine) {
    fill([&](Range range, auto i) { return affine_scale(range, rule_, params.zero_points[i]); });
  } else if (scheme_.mapping == Mapping::Offset) {
    fill([&](Range range, auto i) {
      params.offsets[i] = range.min;
      return offset_scale(range, rule_);
    });
  } else if (format_->scale_kind == ScaleKind::PowerOfTwo) {
    fill([&](Range range, auto) {
      const float largest = largest_magnitude(range);
      return largest == 0 ? 1 : std::max(binade_of(largest) / binade_of(top), kSmallestPowerOfTwo);
    });
  } else if (format_->scale_kind == ScaleKind::Fp8) {
    fill([&](Range range, auto) {
      const float largest = largest_magnitude(range);
      return largest == 0 ? 1 : std::max(nearest_e4m3(divisor_ * (largest / top)), kSmallestE4M3);
    });
  } else {
    fill([&](Range range, auto) { return usable(largest_magnitude(range) / top, top); });
  }
}

std::optional<float> find_unstorable(const ScaledFormat& format, std::span<const float> scales) {
  if (format.scale_kind == ScaleKind::Float) return std::nullopt;
  const auto found = std::ranges::find_if(scales, [&](float scale) {
    if (format.scale_kind == ScaleKind::Fp8) return scale != nearest_e4m3(scale);
    return scale != binade_of(scale) && scale != kSmallestPowerOfTwo;
  });
  return found == scales.end() ? std::nullopt : std::optional(*found);
}

}  // namespace bitlathe
