#include "tensor/default_granularity.h"

#include "codecs/scaled.h"
#include "core/text.h"

namespace bitlathe {

Granularity default_granularity(DType dtype, WeightUse use, const Shape& shape) {
  const Codec& codec = codec_of(dtype);
  if (!has_free_granularity(codec) || codec.scaled->group_size != 0)
    return Scheme::usual_granularity(dtype);
  const bool is_coarse = codec.scaled->bits <= 4;
  if (use == WeightUse::TensorFile) {
    // An f32 scale adds half a bit to each code of such a group.
    constexpr std::size_t kGroup = 64;
    const bool has_long_rows = !shape.empty() && shape.back() >= kGroup;
    if (is_coarse && has_long_rows) return Granularity::per_group(kGroup);
    // Stacked matrices have long rows, and a convolution's kernels short ones.
    return shape.size() > 2 && has_long_rows ? Granularity::per_row() : Granularity::per_channel();
  }
  if (!is_coarse || use == WeightUse::ConvolutionLayer) return Granularity::per_channel();
  // What the 4-bit kernels of each runtime expect.
  return Granularity::per_group(use == WeightUse::Checkpoint ? 128 : 32);
}

bool has_free_granularity(const Codec& codec) {
  return codec.scaled != nullptr && codec.scaled->scale_kind == ScaleKind::Float;
}

bool names_granularity(std::string_view scheme) {
  const auto is_granularity = [](std::string_view option) {
    return option == "tensor" || option == "row" || option.starts_with("channel") ||
           option.starts_with("group");
  };
  return std::ranges::any_of(split(lower_case(scheme), ','), is_granularity);
}

}  // namespace bitlathe
