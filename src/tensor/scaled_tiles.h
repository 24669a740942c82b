// The steps between a tile's floats and its stored codes. They need only the parameters that the
// tile uses, so they serve tensors in memory and those that stream through it alike.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "codecs/codec.h"
#include "codecs/ranges.h"
#include "codecs/scaled.h"
#include "tensor/scale_layout.h"

namespace bitlathe {

/// A tensor's parameters from scale `first` on.
struct ScaleWindow {
  const ScaledFormat& format;
  const ScaleLayout& layout;
  const QuantizationParams& params;
  std::size_t first = 0;

  /// As ScaledFormat's.
  [[nodiscard]] bool encode(Tile tile, const float* values, const CodeRule& rule,
                            std::uint8_t* codes) const;
  void decode(Tile tile, const std::uint8_t* codes, float* values) const;
  /// The values that are further from what they became than rounding explains.
  [[nodiscard]] std::size_t count_clipped(Tile tile, const float* original,
                                          const float* restored) const;
};

/// Widens the ranges that the tile's values belong to. `extremes` starts at scale `first`.
void widen_ranges(const ScaleLayout& layout, Tile tile, const float* values, Extremes& extremes,
                  std::size_t first);
/// Fills `extremes` with the ranges of this tile alone, and gives the scale that they start at.
std::size_t find_tile_ranges(const ScaleLayout& layout, Tile tile, const float* values,
                             Extremes& extremes);

/// Where element `position` starts in a contiguous tensor with rows of `row_length`.
std::size_t byte_offset(const Codec& codec, std::size_t row_length, std::size_t position);
std::size_t byte_count(const Codec& codec, std::size_t row_length, Tile tile);

/// Between one code to a byte and the tile's stored bytes.
void pack_tile(const Codec& codec, std::size_t row_length, Tile tile, const std::uint8_t* codes,
               std::byte* out);
void unpack_tile(const Codec& codec, std::size_t row_length, Tile tile, const std::byte* in,
                 std::uint8_t* codes);

}  // namespace bitlathe
