#include "tensor/scaled_tiles.h"

#include <algorithm>
#include <vector>

#include "codecs/clipping.h"
#include "codecs/packing.h"

namespace bitlathe {
namespace {

/// Calls `visit(offset in the tile, count, scaling)` for each segment, with any divisor applied.
template <class Visit>
void for_each_scaling(const ScaleWindow& window, Tile tile, Visit visit) {
  const QuantizationParams& params = window.params;
  std::vector<float> divided;
  window.layout.for_each_segment(tile, [&](const Segment& segment) {
    const auto part = [&](const auto& list) {
      return list.empty() ? nullptr : list.data() + (segment.first_scale - window.first);
    };
    Scaling scaling = {part(params.scales), part(params.zero_points), part(params.offsets),
                       segment.run};
    if (const float divisor = params.scale_divisor; divisor != 1) {
      divided.assign(scaling.scales, scaling.scales + divide_up(segment.count, segment.run));
      for (float& scale : divided) scale /= divisor;
      scaling.scales = divided.data();
    }
    visit(segment.offset, segment.count, scaling);
  });
}

/// Calls `visit(offset in the tile, count, offset in its bytes)` on stretches without padding.
template <class Visit>
void for_each_packed_stretch(const Codec& codec, std::size_t row_length, Tile tile, Visit visit) {
  const std::size_t length = row_length % codec.block_values == 0 ? tile.count : row_length;
  const std::size_t bytes = codec.row_bytes(length);
  for (std::size_t offset = 0, at = 0; offset < tile.count; offset += length, at += bytes) {
    visit(offset, std::min(length, tile.count - offset), at);
  }
}

}  // namespace

bool ScaleWindow::encode(Tile tile, const float* values, const CodeRule& rule,
                         std::uint8_t* codes) const {
  bool finite = true;
  for_each_scaling(*this, tile, [&](std::size_t offset, std::size_t count, const Scaling& scaling) {
    finite &= format.encode(format, {values + offset, count}, scaling, rule, codes + offset);
  });
  return finite;
}

void ScaleWindow::decode(Tile tile, const std::uint8_t* codes, float* values) const {
  for_each_scaling(*this, tile, [&](std::size_t offset, std::size_t count, const Scaling& scaling) {
    format.decode(format, codes + offset, scaling, {values + offset, count});
  });
}

std::size_t ScaleWindow::count_clipped(Tile tile, const float* original,
                                       const float* restored) const {
  std::size_t clipped = 0;
  for_each_scaling(*this, tile, [&](std::size_t offset, std::size_t count, const Scaling& scaling) {
    clipped += count_clipped_values(format, {original + offset, count}, restored + offset, scaling);
  });
  return clipped;
}

void widen_ranges(const ScaleLayout& layout, Tile tile, const float* values, Extremes& extremes,
                  std::size_t first) {
  layout.for_each_segment(tile, [&](const Segment& segment) {
    extremes.widen({values + segment.offset, segment.count}, segment.run,
                   segment.first_scale - first);
  });
}

std::size_t find_tile_ranges(const ScaleLayout& layout, Tile tile, const float* values,
                             Extremes& extremes) {
  const auto [first, end] = layout.scales_of(tile);
  extremes.reset(end - first);
  widen_ranges(layout, tile, values, extremes, first);
  return first;
}

std::size_t byte_offset(const Codec& codec, std::size_t row_length, std::size_t position) {
  if (codec.block_values == 1) return position * codec.block_bytes;
  return position / row_length * codec.row_bytes(row_length) +
         codec.row_bytes(position % row_length);
}

std::size_t byte_count(const Codec& codec, std::size_t row_length, Tile tile) {
  return byte_offset(codec, row_length, tile.begin + tile.count) -
         byte_offset(codec, row_length, tile.begin);
}

void pack_tile(const Codec& codec, std::size_t row_length, Tile tile, const std::uint8_t* codes,
               std::byte* out) {
  for_each_packed_stretch(codec, row_length, tile, [&](auto offset, auto count, auto at) {
    pack_codes(codec.scaled->bits, {codes + offset, count}, out + at);
  });
}

void unpack_tile(const Codec& codec, std::size_t row_length, Tile tile, const std::byte* in,
                 std::uint8_t* codes) {
  for_each_packed_stretch(codec, row_length, tile, [&](auto offset, auto count, auto at) {
    unpack_codes(codec.scaled->bits, in + at, {codes + offset, count});
  });
}

}  // namespace bitlathe
