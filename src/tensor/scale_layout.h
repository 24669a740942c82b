// Which parameters belong to which element.
#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>

#include "bitlathe/tensor_meta.h"
#include "core/sizes.h"

namespace bitlathe {

/// Consecutive elements, in row-major order.
struct Tile {
  std::size_t begin;
  std::size_t count;
};

/// Part of a tile in which each next `run` elements have the next parameters.
struct Segment {
  /// From the start of the tile.
  std::size_t offset;
  std::size_t count;
  std::size_t first_scale;
  std::size_t run;
};

/// Sees a tensor as [outer, size, inner] around the granularity's axis.
class ScaleLayout {
 public:
  /// Throws InvalidQuantizationAxis.
  ScaleLayout(const Shape& shape, const Granularity& granularity);

  /// [] per tensor, [channels] per channel, and the tensor's rank for groups.
  [[nodiscard]] const Shape& scale_shape() const { return scale_shape_; }
  [[nodiscard]] std::size_t scale_count() const { return scale_count_; }
  /// The elements of the fewest whole rows that share no scale with other rows.
  [[nodiscard]] std::size_t unit() const { return unit_; }

  template <class Visit>
  void for_each_segment(Tile tile, Visit visit) const {
    for (std::size_t offset = 0; offset < tile.count;) {
      Segment segment = segment_at(tile.begin + offset);
      segment.offset = offset;
      segment.count = std::min(segment.count, tile.count - offset);
      visit(segment);
      offset += segment.count;
    }
  }

  /// The first scale that the tile uses, and the one after its last.
  [[nodiscard]] std::pair<std::size_t, std::size_t> scales_of(Tile tile) const;

 private:
  [[nodiscard]] Segment segment_at(std::size_t position) const;

  Shape scale_shape_;
  std::size_t scale_count_ = 1;
  std::size_t unit_;
  std::size_t size_ = 1;
  std::size_t inner_;
  /// 0 unless the granularity is by groups.
  std::size_t group_ = 0;
};

/// Throws unless the parameters suit a tensor of that shape and dtype, but for the values of the
/// zero points and scales, which check_stored_params looks at.
void check_params_fit(const Shape& shape, DType dtype, const QuantizationParams& params);
void check_stored_params(DType dtype, const QuantizationParams& params);

}  // namespace bitlathe
