// Products of floats with a block of weights that was decoded into the cache, and their helpers.
#pragma once

#include <cstddef>
#include <span>

#include "compute/integer_panels.h"

namespace bitlathe {

/// out[rows][outputs] += left[rows][inputs] times a contiguous block.
struct BlockProduct {
  const float* left;
  std::size_t left_stride;
  std::size_t rows;
  const float* block;
  std::size_t inputs;
  std::size_t outputs;
  float* out;
  std::size_t out_stride;
};

/// The block is [inputs][outputs], a whole number of strips wide.
void add_outer_products(const BlockProduct& product);

inline constexpr std::size_t kDotOutputs = 4;
/// The block is [kDotOutputs][inputs].
void add_dot_products(const BlockProduct& product);

/// Writes one strip's values as [count][kStripOutputs]. `first_input` is a multiple of 8, and the
/// block has room for `count` rounded up to one.
void decode_strip(const IntegerPanels& weights, std::size_t first_output, std::size_t first_input,
                  std::size_t count, float* block);

/// For each row, out = in * scales. The two may be the same rows.
void scale_columns(const float* in, std::size_t rows, std::span<const float> scales, float* out);

/// out[column][row] = in[row][column]
void transpose(const float* in, std::size_t in_stride, std::size_t rows, std::size_t columns,
               float* out, std::size_t out_stride);

}  // namespace bitlathe
