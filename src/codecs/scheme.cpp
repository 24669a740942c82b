#include "bitlathe/scheme.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <ostream>
#include <utility>

#include "codecs/codec.h"
#include "codecs/scaled.h"
#include "core/fail.h"
#include "core/text.h"

namespace bitlathe {
namespace {

// In the order of their enums.
constexpr std::array<std::string_view, 3> kMappings = {"symmetric", "affine", "offset"};
constexpr std::array<std::string_view, 3> kRoundings = {"ties_even", "ties_away", "ties_up"};

template <class Enum>
bool read_word(std::span<const std::string_view> names, std::string_view word, Enum& value) {
  const auto found = std::ranges::find(names, word);
  if (found != names.end()) value = static_cast<Enum>(found - names.begin());
  return found != names.end();
}

std::optional<Granularity> read_granularity(std::string_view text) {
  if (text == "tensor") return Granularity::per_tensor();
  if (text == "row") return Granularity::per_row();
  const std::vector<std::string_view> words = split(text, ':');
  if (words[0] == "channel" && words.size() <= 2) {
    const auto axis = words.size() == 2 ? parse_number<int>(words[1]) : 0;
    if (axis) return Granularity::per_channel(*axis);
  }
  if (words[0] == "group" && (words.size() == 2 || words.size() == 3)) {
    const auto size = parse_number<std::size_t>(words[1]);
    const auto axis = words.size() == 3 ? parse_number<int>(words[2]) : -1;
    if (size > 0U && axis) return Granularity::per_group(*size, *axis);
  }
  return std::nullopt;
}

void check_granularity(const Granularity& granularity) {
  if (granularity.kind == Granularity::Kind::Group && granularity.group_size == 0) {
    fail(ErrorCode::InvalidArgument, "a group needs at least one value");
  }
}

void check_length(std::size_t length, std::size_t scales, std::string_view what) {
  if (length != scales) {
    fail(ErrorCode::QuantizationVectorLengthMismatch,
         "there are {} scales and {} {}; give one for each scale", scales, length, what);
  }
}

bool is_scale(float scale) { return scale > 0 && scale <= FLT_MAX; }

}  // namespace

Granularity Granularity::parse(std::string_view text) {
  if (const auto granularity = read_granularity(lower_case(text))) return *granularity;
  fail(ErrorCode::InvalidArgument,
       "\"{}\" is not a granularity; use tensor, channel, channel:AXIS, row, group:N or "
       "group:N:AXIS, with N above 0",
       text);
}

std::string Granularity::name() const {
  if (kind == Kind::Tensor) return "tensor";
  if (kind == Kind::Channel) return axis == 0 ? "channel" : fmt::format("channel:{}", axis);
  if (*this == per_row()) return "row";
  return axis == -1 ? fmt::format("group:{}", group_size)
                    : fmt::format("group:{}:{}", group_size, axis);
}

Mapping Scheme::usual_mapping(DType dtype) {
  const ScaledFormat* format = codec_of(dtype).scaled;
  const bool is_unsigned = format != nullptr && format->is_integer() && format->lowest == 0;
  return is_unsigned ? Mapping::Affine : Mapping::Symmetric;
}

Granularity Scheme::usual_granularity(DType dtype) {
  const ScaledFormat* format = codec_of(dtype).scaled;
  if (format == nullptr || format->group_size == 0) return Granularity::per_tensor();
  return Granularity::per_group(format->group_size);
}

Scheme Scheme::parse(std::string_view text) {
  const std::string lower = lower_case(text);
  const std::vector<std::string_view> words = split(lower, ',');
  Scheme scheme = {dtype_from_name(words[0])};
  for (const std::string_view word : std::span(words).subspan(1)) {
    const auto bits = word.starts_with("bits:") ? parse_number<int>(word.substr(5)) : std::nullopt;
    if (bits) {
      scheme.bits = *bits;
    } else if (const auto granularity = read_granularity(word)) {
      scheme.granularity = *granularity;
    } else if (!read_word(kMappings, word, scheme.mapping) &&
               !read_word(kRoundings, word, scheme.rounding)) {
      fail(ErrorCode::InvalidArgument,
           "\"{}\" in the scheme \"{}\" is not an option; use {}, {}, bits:N, tensor, "
           "channel[:AXIS], row or group:N[:AXIS]",
           word, text, fmt::join(kMappings, ", "), fmt::join(kRoundings, ", "));
    }
  }
  scheme.validate();
  return scheme;
}

std::string Scheme::name() const {
  const Scheme usual = {dtype};
  std::string text(dtype_name(dtype));
  const auto add = [&](std::string_view option) { text.append(",").append(option); };
  if (mapping != usual.mapping) add(kMappings.at(std::size_t(mapping)));
  if (granularity != usual.granularity) add(granularity.name());
  if (rounding != usual.rounding) add(kRoundings.at(std::size_t(rounding)));
  if (bits != usual.bits) add(fmt::format("bits:{}", bits));
  return text;
}

void Scheme::validate() const {
  const Codec& codec = codec_of(dtype);
  const ScaledFormat* format = codec.scaled;
  const Scheme usual = {dtype};
  if (format == nullptr && codec.encode == nullptr) {
    fail(ErrorCode::InvalidArgument,
         "cannot quantize to {}; `bitlathe schemes` lists the types that work, such as int8",
         codec.name);
  }
  check_granularity(granularity);
  const bool is_free = format != nullptr && format->scale_kind == ScaleKind::Float;
  if (!is_free && granularity != usual.granularity) {
    fail(ErrorCode::InvalidArgument, "{} has no choice of granularity; leave out \"{}\"",
         codec.name, granularity.name());
  }
  if (format == nullptr || !format->is_integer()) {
    if (mapping == usual.mapping && rounding == usual.rounding && bits == 0) return;
    fail(ErrorCode::InvalidArgument,
         "{}: only int2 to uint8 have a choice of mapping, rounding and bits", name());
  }
  if (bits != 0 && (bits < 2 || bits > format->bits)) {
    fail(ErrorCode::InvalidArgument, "{} cannot hold codes of {} bits; use 2 to {}", codec.name,
         bits, format->bits);
  }
}

QuantizationParams QuantizationParams::per_tensor(float scale, std::int32_t zero_point) {
  QuantizationParams params = {{scale}, {zero_point}};
  params.validate();
  return params;
}

QuantizationParams QuantizationParams::per_channel(std::vector<float> scales,
                                                   std::vector<std::int32_t> zero_points,
                                                   int axis) {
  QuantizationParams params = {std::move(scales), std::move(zero_points),
                               Granularity::per_channel(axis)};
  params.validate();
  return params;
}

void QuantizationParams::validate() const {
  if (scales.empty()) {
    fail(ErrorCode::EmptyQuantizationChannels, "quantization parameters need at least one scale");
  }
  if (!zero_points.empty()) check_length(zero_points.size(), scales.size(), "zero points");
  if (!offsets.empty()) check_length(offsets.size(), scales.size(), "offsets");
  if (const auto bad = std::ranges::find_if_not(scales, is_scale); bad != scales.end()) {
    fail(ErrorCode::InvalidQuantizationScale, "scale {} is {}; it must be finite and above 0",
         bad - scales.begin(), *bad);
  }
  if (!is_scale(scale_divisor)) {
    fail(ErrorCode::InvalidQuantizationScale,
         "the scale divisor is {}; it must be finite and above 0", scale_divisor);
  }
  if (!std::ranges::all_of(offsets, [](float offset) { return std::isfinite(offset); })) {
    fail(ErrorCode::NonFinite, "the offsets of quantization parameters must be finite");
  }
  check_granularity(granularity);
}

std::ostream& operator<<(std::ostream& out, const Range& range) {
  return out << fmt::format("Range {{ min: {}, max: {} }}", range.min, range.max);
}

std::ostream& operator<<(std::ostream& out, const Granularity& granularity) {
  return out << granularity.name();
}

std::ostream& operator<<(std::ostream& out, Mapping mapping) {
  return out << kMappings.at(std::size_t(mapping));
}

std::ostream& operator<<(std::ostream& out, Rounding rounding) {
  return out << kRoundings.at(std::size_t(rounding));
}

std::ostream& operator<<(std::ostream& out, const Scheme& scheme) { return out << scheme.name(); }

std::ostream& operator<<(std::ostream& out, const QuantizationParams& params) {
  return out << fmt::format(
             "QuantizationParams {{ granularity: {}, scales: {}, zero_points: {}, offsets: {}, "
             "scale_divisor: {} }}",
             params.granularity.name(), params.scales, params.zero_points, params.offsets,
             params.scale_divisor);
}

}  // namespace bitlathe
