// Views of weights that a publisher stored as codes and scales. Callers check the shapes.
#pragma once

#include <cstddef>
#include <optional>

#include "files/stored/stored_tensor.h"

namespace bitlathe {

/// How a row's codes lie in its bytes, lowest bits first.
struct CodeFields {
  int bits = 8;
  /// Whether each 32-bit word holds only whole codes, and pads the rest.
  bool pads_words = false;

  [[nodiscard]] std::size_t words_for(std::size_t codes) const;
};

/// The values that share a scale. The last block of each axis may be cut short.
struct ScaleBlock {
  std::size_t rows;
  std::size_t columns;

  bool operator==(const ScaleBlock&) const = default;
};

/// value = (code - zero point) * scale
struct ScaledWeight {
  /// Of the values: a matrix, or a stack of them.
  Shape shape;
  /// Only its bytes matter. Each row of values starts a new row of it.
  StoredTensor codes;
  /// What one code is once it has a byte to itself: a small float, QInt8 or QUInt8.
  DType code_type;
  CodeFields fields = {};

  /// F32: a matrix of blocks for each matrix of values, or one for them all.
  StoredTensor scales = {};
  ScaleBlock block = {};
  /// F32, shaped as the scales. `zero_offset` is added to each, and stands in if there are none.
  std::optional<StoredTensor> zero_points = {};
  int zero_offset = 0;
  /// F32: for each column, its block, where blocks are not runs of columns.
  std::optional<StoredTensor> column_blocks = {};
  /// F32, one or one for each matrix. The scales are multiplied or divided by it.
  std::optional<StoredTensor> global_scale = {};
  bool global_scale_divides = false;
};

/// F32 values, under the name of the codes.
StoredTensor dequantized(ScaledWeight weight);

/// F32 of `shape`, from 32-bit words that each hold codes of one column in several rows.
StoredTensor unpacked_down_columns(StoredTensor words, Shape shape, CodeFields fields);

/// GGUF's MXFP4 blocks, with the very codes and scales of `blocks` (U8 [..., n, 16], two codes to
/// a byte) and `exponents` (U8 [..., n]).
StoredTensor as_gguf_mxfp4(StoredTensor blocks, StoredTensor exponents);

}  // namespace bitlathe
