#include "rounding/quantize_with_hessian.h"

#include <fmt/ranges.h>

#include "bitlathe/quantize.h"
#include "core/fail.h"
#include "core/parallel.h"
#include "rounding/error_feedback.h"
#include "rounding/scaled_quantizer.h"

namespace bitlathe {

TensorData quantize(const TensorData& matrix, const Scheme& scheme, const Hessian& hessian,
                    const Context& context) {
  const std::size_t columns = hessian.columns();
  if (matrix.shape().size() != 2 || matrix.shape()[1] != columns) {
    fail(ErrorCode::ShapeMismatch, "this Hessian is for a matrix of shape [outputs, {}], not {}",
         columns, matrix.shape());
  }
  if (hessian.num_samples() == 0)
    fail(ErrorCode::InvalidArgument, "the Hessian has seen no finite input; update it first");
  return quantize_by_groups(matrix, scheme, {&hessian, 1}, context);
}

TensorData quantize_by_groups(const TensorData& matrix, const Scheme& scheme,
                              std::span<const Hessian> hessians, const Context& context) {
  // This checks the values and the scheme, and chooses any separate scales.
  TensorData result = quantize(matrix, scheme, context);
  const Codec& codec = codec_of(scheme.dtype);
  if (codec.kind == CodecKind::Float) return result;

  const BlockFormat* blocks = codec.block_format;
  const TensorData floats = dequantize(matrix, context);
  const std::span<std::byte> bytes = result.as_mut_bytes();
  const std::size_t columns = matrix.shape()[1];
  for (std::size_t group = 0; group < hessians.size(); ++group) {
    const FeedbackFactor factor(hessians[group], blocks ? act_order_for({&blocks, 1}) : ActOrder(),
                                context);
    const std::size_t count = matrix.shape()[0] / hessians.size();
    parallel_for(context, count, kPanelRows, [&](std::size_t begin, std::size_t end) {
      const std::size_t top = group * count + begin;
      const Tile panel = {top * columns, (end - begin) * columns};
      const auto rows = floats.as_slice<float>().subspan(panel.begin, panel.count);
      std::byte* out = &bytes[top * codec.row_bytes(columns)];
      if (blocks != nullptr) {
        round_to_blocks(*blocks, factor, rows, out);
      } else {
        const QuantizationParams& params = *result.meta().quantization();
        const ScaleLayout layout(matrix.shape(), params.granularity);
        round_to_scales({scheme}, factor, {*codec.scaled, layout, params}, panel, rows.data(), out);
      }
    });
  }
  return result;
}

}  // namespace bitlathe
