#include "rounding/scale_rule.h"

#include <algorithm>
#include <vector>

#include "codecs/scales.h"
#include "tensor/scaled_tiles.h"

namespace bitlathe {
namespace {

void share_among_rows(std::span<Range> ranges, std::size_t per_row, std::size_t rows) {
  for (std::size_t first = 0; first < ranges.size(); first += rows * per_row) {
    const std::span<Range> band =
        ranges.subspan(first, std::min(rows * per_row, ranges.size() - first));
    for (std::size_t i = per_row; i < band.size(); ++i) {
      Range& shared = band[i % per_row];
      shared = {std::min(shared.min, band[i].min), std::max(shared.max, band[i].max)};
    }
    for (std::size_t i = per_row; i < band.size(); ++i) band[i] = band[i - per_row];
  }
}

void round_scales(DType dtype, std::span<float> scales) {
  const Codec& codec = codec_of(dtype);
  const float smallest = dtype == DType::F16 ? 0x1p-24F : 0x1p-126F;
  for (float& scale : scales) scale = std::clamp(scale, smallest, codec.largest);
  std::vector<std::byte> bytes(codec.row_bytes(scales.size()));
  codec.encode({scales}, bytes.data());
  codec.decode(bytes.data(), scales);
}

}  // namespace

CodeRule ScaleRule::code_rule() const {
  CodeRule rule = code_rule_of(scheme);
  if (uses_lowest_code) rule.lowest = scaled_format_of(scheme).lowest;
  return rule;
}

QuantizationParams ScaleRule::choose(std::span<Range> ranges, std::size_t per_row) const {
  if (largest != 0 && scheme.granularity == Granularity::per_tensor())
    ranges.front() = {-largest, largest};
  if (rows_per_scale > 1) share_among_rows(ranges, per_row, rows_per_scale);
  const ScaleChooser chooser(scheme, largest);
  QuantizationParams params = chooser.blank(ranges.size());
  chooser.choose(ranges, params, 0);
  const ScaledFormat& format = scaled_format_of(scheme);
  if (uses_lowest_code) {
    // With one more code, the range reaches half a step further.
    const auto highest = static_cast<float>(format.highest);
    for (float& scale : params.scales) scale *= highest / (highest + 0.5F);
  }
  if (format.scale_kind == ScaleKind::Float && scale_type != DType::F32)
    round_scales(scale_type, params.scales);
  return params;
}

void round_in_place(const ScaleRule& rule, std::span<float> rows, std::size_t columns) {
  const ScaleLayout layout({rows.size() / columns, columns}, rule.scheme.granularity);
  const Tile tile = {0, rows.size()};
  Extremes extremes;
  find_tile_ranges(layout, tile, rows.data(), extremes);
  std::vector<Range> ranges;
  if (!extremes.read(ranges)) return;
  const QuantizationParams params = rule.choose(ranges, ranges.size() * columns / rows.size());
  const ScaleWindow window = {scaled_format_of(rule.scheme), layout, params};
  std::vector<std::uint8_t> codes(rows.size());
  if (window.encode(tile, rows.data(), rule.code_rule(), codes.data()))
    window.decode(tile, codes.data(), rows.data());
}

}  // namespace bitlathe
