// Views of a weight with an adapter's change. Callers check the shapes.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "files/stored/stored_tensor.h"

namespace bitlathe {

/// scale * left * right, for one matrix or for each of a stack.
struct LowRank {
  /// [..., rows, rank]
  StoredTensor left;
  /// [..., rank, columns]
  StoredTensor right;
  float scale;

  [[nodiscard]] LowRank transposed() const;
};

/// Keeps the factors of the few matrices that are being read, so that an adapter is never in memory
/// whole.
class FactorCache;
std::shared_ptr<FactorCache> make_factor_cache();

/// F32. The sums are the same however the view is read.
StoredTensor plus_low_rank(StoredTensor weight, const LowRank& change,
                           std::shared_ptr<FactorCache> cache);

/// F32: each row of a matrix, scaled to the Euclidean length that `lengths` gives it.
StoredTensor with_row_lengths(StoredTensor matrix, StoredTensor lengths);

/// Row `indices[i]` of the matrix is row `i` of `rows`.
StoredTensor with_rows(StoredTensor matrix, const std::vector<std::size_t>& indices,
                       StoredTensor rows);

}  // namespace bitlathe
