#include <fmt/ranges.h>

#include "bitlathe/quantize.h"
#include "core/fail.h"
#include "tensor/tiles.h"

namespace bitlathe {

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
    ErrorMeasures measures;
    for (std::size_t i = first; i < end; ++i) {
      const std::span<const float> xs = before.values(tiles[i]);
      const std::span<const float> ys = after.values(tiles[i]);
      measures.add(xs, ys);
      if (!params) continue;
      const ScaleWindow window = {*codec_of(restored.dtype()).scaled, layout, *params};
      measures.add_clipped(window.count_clipped(tiles[i], xs.data(), ys.data()));
    }
    pieces[first / tiles.per_piece()] = measures;
  });
  ErrorMeasures total;
  for (const ErrorMeasures& piece : pieces) total.merge(piece);
  return total;
}

}  // namespace bitlathe
