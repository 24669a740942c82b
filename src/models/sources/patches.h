// F32 views whose values are computed a rectangle at a time.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "files/stored/stored_tensor.h"

namespace bitlathe {

/// A tensor as a stack of matrices: its last two axes, and all that come before them.
struct MatrixStack {
  explicit MatrixStack(const Shape& shape);

  std::size_t matrices = 1;
  std::size_t rows = 1;
  std::size_t columns = 1;
};

/// Whole rows of one matrix, or a part of one row.
struct Patch {
  std::size_t matrix;
  std::size_t first_row;
  std::size_t rows;
  std::size_t first_column;
  std::size_t columns;

  /// Where it starts among the tensor's values.
  [[nodiscard]] std::size_t start(const MatrixStack& stack) const {
    return (matrix * stack.rows + first_row) * stack.columns + first_column;
  }
};

/// Fills a patch's values, row by row. Several threads may call it at once.
using PatchFiller = std::function<void(const Patch&, std::span<float>)>;

StoredTensor computed_by_patch(std::string name, Shape shape, PatchFiller fill);

/// Values [first, first + count) of an F32 tensor.
std::vector<float> floats_of(const StoredTensor& tensor, std::size_t first, std::size_t count);

}  // namespace bitlathe
