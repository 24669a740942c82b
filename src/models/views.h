// Stored tensors seen in another shape, order or type. A view does its work as ranges are read,
// and needs little more memory than the range. It keeps the name of its (first) source.
//
// Views that only move values keep the type. That includes GGUF block types, whose last axis must
// be cut on whole blocks. Arguments that do not fit the shape are an error.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "files/stored/stored_tensor.h"

namespace bitlathe {

/// Indices that follow one another along an axis.
struct IndexRun {
  std::size_t first;
  std::size_t count;
};

/// The view's axis has `length` indices. `source_of(i)` gives the source's index for index `i`,
/// and how many in a row (1 or more) are known to follow on from there.
StoredTensor gathered(StoredTensor source, std::size_t axis, std::size_t length,
                      std::function<IndexRun(std::size_t)> source_of);

StoredTensor sliced(StoredTensor source, std::size_t axis, std::size_t first, std::size_t count);

/// One index of an axis, which the view no longer has.
StoredTensor selected(StoredTensor source, std::size_t axis, std::size_t index);

/// Runs of `run` indices, laid out as a table of `rows` by `columns`.
struct RunTable {
  std::size_t rows;
  std::size_t columns;
  std::size_t run = 1;
};

/// Takes the axis as one or more such tables, and goes through each column by column. With 2 rows
/// and 3 columns, runs 0 1 2 3 4 5 become 0 3 1 4 2 5.
StoredTensor interleaved(StoredTensor source, std::size_t axis, RunTable table);

/// The parts agree in all other axes. If their types differ, the view is F32.
StoredTensor concatenated(std::vector<StoredTensor> parts, std::size_t axis);

/// Along a new first axis.
StoredTensor stacked(std::vector<StoredTensor> parts);

StoredTensor reshaped(StoredTensor source, Shape shape);

/// Swaps the last two axes, of which neither is empty. Block types become F32. To cut the last axis
/// finely, as by taking every other column, it is quicker to transpose first.
StoredTensor transposed(StoredTensor source);

/// F32 values, after `change`.
StoredTensor mapped(StoredTensor source, std::function<void(std::span<float>)> change);
StoredTensor plus(StoredTensor source, float addend);
StoredTensor times(StoredTensor source, float factor);
/// With a factor for each index of an axis.
StoredTensor times_along(StoredTensor source, std::size_t axis, std::vector<float> factors);
/// -exp(x), as state-space layers want their A_log.
StoredTensor negated_exp(StoredTensor source);

/// In a plain float type. Reading a value that the type cannot hold is an error.
StoredTensor rounded_to(StoredTensor source, DType dtype);

/// An F32 vector.
StoredTensor constant(std::vector<float> values);
/// F32, and `value` throughout.
StoredTensor filled(Shape shape, float value);

}  // namespace bitlathe
