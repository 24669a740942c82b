#include "tensor/scale_layout.h"

#include <fmt/ranges.h>

#include <cstdint>
#include <span>

#include "codecs/codec.h"
#include "codecs/scales.h"
#include "core/fail.h"

namespace bitlathe {

ScaleLayout::ScaleLayout(const Shape& shape, const Granularity& granularity)
    : unit_(saturating_product(shape)), inner_(unit_) {
  if (granularity.kind == Granularity::Kind::Tensor) return;
  const auto rank = std::ssize(shape);
  if (granularity.axis >= rank || granularity.axis < -rank) {
    fail(ErrorCode::InvalidQuantizationAxis,
         "a tensor of shape {} has no axis {} to quantize along", shape, granularity.axis);
  }
  const std::size_t axis = granularity.axis < 0 ? granularity.axis + rank : granularity.axis;
  size_ = shape[axis];
  inner_ = saturating_product(std::span(shape).subspan(axis + 1));
  if (granularity.kind == Granularity::Kind::Channel) {
    scale_shape_ = {size_};
    const bool is_outermost = saturating_product(std::span(shape).first(axis)) == 1;
    if (is_outermost && axis + 1 < shape.size()) unit_ = inner_;
  } else {
    if (granularity.group_size == 0) {
      fail(ErrorCode::InvalidArgument, "a group needs at least one value");
    }
    group_ = std::clamp<std::size_t>(size_, 1, granularity.group_size);
    scale_shape_ = shape;
    scale_shape_[axis] = divide_up(size_, group_);
    unit_ = saturating_multiply(size_, inner_);
  }
  scale_count_ = saturating_product(scale_shape_);
}

Segment ScaleLayout::segment_at(std::size_t position) const {
  constexpr std::size_t kRest = SIZE_MAX;
  if (scale_count_ == 1) return {0, kRest, 0, unit_};
  const std::size_t inner = position % inner_;
  const std::size_t along = position / inner_ % size_;
  if (group_ == 0)
    return {0, inner != 0 ? inner_ - inner : (size_ - along) * inner_, along, inner_};
  const std::size_t group = position / unit_ * divide_up(size_, group_) + along / group_;
  if (inner_ != 1) return {0, inner_ - inner, group * inner_ + inner, 1};
  if (along % group_ != 0) {
    return {0, std::min(group_ - along % group_, size_ - along), group, group_};
  }
  return {0, size_ % group_ == 0 ? kRest : size_ - along, group, group_};
}

std::pair<std::size_t, std::size_t> ScaleLayout::scales_of(Tile tile) const {
  std::size_t first = SIZE_MAX;
  std::size_t end = 0;
  for_each_segment(tile, [&](const Segment& segment) {
    first = std::min(first, segment.first_scale);
    end = std::max(end, segment.first_scale + divide_up(segment.count, segment.run));
  });
  return {first, end};
}

void check_params_fit(const Shape& shape, DType dtype, const QuantizationParams& params) {
  const Codec& codec = codec_of(dtype);
  const auto refuse = [&](std::string_view what) {
    fail(ErrorCode::UnexpectedQuantizationParams, "{} takes no {}", codec.name, what);
  };
  if (codec.scaled == nullptr) refuse("quantization parameters");
  if (!codec.scaled->is_integer() && !params.offsets.empty()) refuse("offsets");
  if (codec.scaled->scale_kind != ScaleKind::Fp8 && params.scale_divisor != 1) {
    refuse("scale divisor");
  }
  // A tensor without elements may have no channels or groups either.
  const bool has_none = params.scales.empty() && params.zero_points.empty() &&
                        params.offsets.empty() && saturating_product(shape) == 0;
  if (!has_none) params.validate();
  Scheme{.dtype = dtype, .granularity = params.granularity}.validate();
  const std::size_t expected = ScaleLayout(shape, params.granularity).scale_count();
  if (params.scales.size() != expected) {
    fail(ErrorCode::QuantizationChannelCountMismatch,
         "shape {} with granularity {} needs {} scales, and there are {}", shape,
         params.granularity.name(), expected, params.scales.size());
  }
}

void check_stored_params(DType dtype, const QuantizationParams& params) {
  const Codec& codec = codec_of(dtype);
  const ScaledFormat& format = *codec.scaled;
  for (const std::int32_t zero_point : params.zero_points) {
    if (zero_point < format.lowest || zero_point > format.highest) {
      fail(ErrorCode::InvalidQuantizationZeroPoint,
           "a zero point is {}; {} needs one from {} to {}", zero_point, codec.name, format.lowest,
           format.highest);
    }
  }
  if (const auto scale = find_unstorable(format, params.scales)) {
    fail(ErrorCode::InvalidQuantizationScale, "a scale is {}; those of {} are {}", *scale,
         codec.name,
         format.scale_kind == ScaleKind::Fp8 ? "fp8_e4m3 numbers" : "powers of two from 2^-127");
  }
}

}  // namespace bitlathe
