#include <fmt/ranges.h>

#include <array>

#include "bitlathe/hessian.h"
#include "bitlathe/quantize.h"
#include "codecs/scales.h"
#include "core/fail.h"
#include "core/parallel.h"
#include "rounding/error_feedback.h"
#include "tensor/scaled_tiles.h"

namespace bitlathe {
namespace {

/// Chooses new codes for the rows of `panel`, under the scales that `result` has.
void round_to_scales(const Scheme& scheme, const FeedbackFactor& factor, const float* rows,
                     Tile panel, const QuantizationParams& params, const ScaleLayout& layout,
                     std::byte* out) {
  const std::size_t columns = factor.size();
  const std::size_t count = panel.count / columns;
  // One column of the panel is encoded as a vector with parameters for each value.
  const ScaleLayout each_its_own({count}, Granularity::per_channel());
  QuantizationParams of_column = ScaleChooser(scheme).blank(count);
  of_column.scale_divisor = params.scale_divisor;
  const ScaleWindow window = {scaled_format_of(scheme), each_its_own, of_column};
  const CodeRule rule = code_rule_of(scheme);
  const auto scale_at = [&](std::size_t element) { return layout.scales_of({element, 1}).first; };
  std::array<std::size_t, kPanelRows> row_scales;
  for (std::size_t row = 0; row < count; ++row)
    row_scales[row] = scale_at(panel.begin + row * columns);

  std::vector<std::uint8_t> codes(panel.count);
  const auto round_column = [&](std::size_t position, const float* values, float* errors) {
    const std::size_t column = factor.column(position);
    const std::size_t column_scale = scale_at(column);
    for (std::size_t row = 0; row < count; ++row) {
      const std::size_t scale = row_scales[row] + column_scale;
      of_column.scales[row] = params.scales[scale];
      if (!params.zero_points.empty()) of_column.zero_points[row] = params.zero_points[scale];
      if (!params.offsets.empty()) of_column.offsets[row] = params.offsets[scale];
    }
    std::array<std::uint8_t, kPanelRows> chosen;
    if (!window.encode({0, count}, values, rule, chosen.data()))
      fail(ErrorCode::OutOfRange, "error feedback overflows on weights this large; leave it out");
    window.decode({0, count}, chosen.data(), errors);
    for (std::size_t row = 0; row < count; ++row) {
      codes[row * columns + column] = chosen[row];
      errors[row] = (values[row] - errors[row]) / *factor.at(position, position);
    }
  };
  round_panel(factor, {rows, columns}, count, {1, round_column});
  pack_tile(codec_of(scheme.dtype), columns, panel, codes.data(), out);
}

}  // namespace

TensorData quantize(const TensorData& matrix, const Scheme& scheme, const Hessian& hessian,
                    const Context& context) {
  const std::size_t columns = hessian.columns();
  if (matrix.shape().size() != 2 || matrix.shape()[1] != columns) {
    fail(ErrorCode::ShapeMismatch, "this Hessian is for a matrix of shape [outputs, {}], not {}",
         columns, matrix.shape());
  }
  if (hessian.num_samples() == 0)
    fail(ErrorCode::InvalidArgument, "the Hessian has seen no finite input; update it first");
  // This checks the values and the scheme, and chooses any separate scales.
  TensorData result = quantize(matrix, scheme, context);
  const Codec& codec = codec_of(scheme.dtype);
  if (codec.kind == CodecKind::Float) return result;

  const BlockFormat* blocks = codec.block_format;
  const FeedbackFactor factor(hessian, blocks ? act_order_for({&blocks, 1}) : ActOrder(), context);
  const TensorData floats = dequantize(matrix, context);
  const std::span<std::byte> bytes = result.as_mut_bytes();
  parallel_for(context, matrix.shape()[0], kPanelRows, [&](std::size_t begin, std::size_t end) {
    const Tile panel = {begin * columns, (end - begin) * columns};
    const auto rows = floats.as_slice<float>().subspan(panel.begin, panel.count);
    std::byte* out = &bytes[begin * codec.row_bytes(columns)];
    if (blocks != nullptr) {
      round_to_blocks(*blocks, factor, rows, out);
    } else {
      const QuantizationParams& params = *result.meta().quantization();
      round_to_scales(scheme, factor, rows.data(), panel, params,
                      ScaleLayout(matrix.shape(), params.granularity), out);
    }
  });
  return result;
}

}  // namespace bitlathe
