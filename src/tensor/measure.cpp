#include <fmt/ranges.h>

#include <cmath>

#include "bitlathe/quantize.h"
#include "core/fail.h"
#include "tensor/tiles.h"

namespace bitlathe {
namespace {

/// Rounding moves a value by at most half the widest gap between codes, give or take the rounding
/// of the floats themselves.
std::size_t count_clipped(const float* original, const float* restored, std::size_t count,
                          const Scaling& scaling, float widest_gap) {
  const float reach = widest_gap * (0.5F + 0x1p-12F);
  const auto is_clipped = [&](std::size_t i, float scale) -> std::uint32_t {
    return std::abs(original[i] - restored[i]) > reach * scale + std::abs(original[i]) * 0x1p-22F;
  };
  std::uint32_t clipped = 0;
  if (scaling.run == 1) {
    for (std::size_t i = 0; i < count; ++i) clipped += is_clipped(i, scaling.scales[i]);
    return clipped;
  }
  for (std::size_t begin = 0, run = 0; begin < count; begin += scaling.run, ++run) {
    const std::size_t end = std::min(count, begin + scaling.run);
    for (std::size_t i = begin; i < end; ++i) clipped += is_clipped(i, scaling.scales[run]);
  }
  return clipped;
}

}  // namespace

ErrorMeasures measure_error(const TensorData& original, const TensorData& restored,
                            const Context& context) {
  if (original.shape() != restored.shape()) {
    fail(ErrorCode::ShapeMismatch, "cannot compare shape {} with shape {}; they must be equal",
         original.shape(), restored.shape());
  }
  const auto& params = restored.meta().quantization();
  const ScaleLayout layout(restored.shape(), params ? params->granularity : Granularity());
  const Tiles tiles(original.meta());
  std::vector<ErrorMeasures> pieces(divide_up(tiles.size(), tiles.per_piece()));
  parallel_for(context, tiles.size(), tiles.per_piece(), [&](std::size_t first, std::size_t end) {
    TileReader before(original);
    TileReader after(restored);
    Scratch<float> scales;
    ErrorMeasures measures;
    for (std::size_t i = first; i < end; ++i) {
      const std::span<const float> xs = before.values(tiles[i]);
      const std::span<const float> ys = after.values(tiles[i]);
      measures.add(xs, ys);
      if (!params) continue;
      layout.for_each_segment(tiles[i], [&](const Segment& segment) {
        measures.add_clipped(count_clipped(&xs[segment.offset], &ys[segment.offset], segment.count,
                                           scaling_of(*params, segment, scales),
                                           codec_of(restored.dtype()).scaled->widest_gap));
      });
    }
    pieces[first / tiles.per_piece()] = measures;
  });
  ErrorMeasures total;
  for (const ErrorMeasures& piece : pieces) total.merge(piece);
  return total;
}

}  // namespace bitlathe
