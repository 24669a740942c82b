#include "models/sources/low_rank.h"

#include <algorithm>
#include <cmath>
#include <list>
#include <map>
#include <mutex>
#include <utility>

#include "files/stored/decoded.h"
#include "models/sources/patches.h"
#include "models/views.h"

namespace bitlathe {

class FactorCache {
 public:
  struct Factors {
    const LowRank* change;
    std::size_t matrix;
    std::vector<float> left;
    std::vector<float> right;
  };

  /// Its factors are F32. Held here, so that its address can stand for it.
  const LowRank* hold(const LowRank& change) {
    return &changes_.emplace_back(as_f32(change.left), as_f32(change.right), change.scale);
  }

  std::shared_ptr<const Factors> get(const LowRank* change, std::size_t matrix) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find_if(recent_, [&](const auto& factors) {
      return factors->change == change && factors->matrix == matrix;
    });
    if (found != recent_.end()) {
      recent_.splice(recent_.begin(), recent_, found);
      return recent_.front();
    }
    if (recent_.size() == kKept) recent_.pop_back();
    Factors factors = {change, matrix, matrix_of(change->left, matrix),
                       matrix_of(change->right, matrix)};
    for (float& value : factors.left) value *= change->scale;
    return recent_.emplace_front(std::make_shared<const Factors>(std::move(factors)));
  }

 private:
  static constexpr std::size_t kKept = 8;

  static std::vector<float> matrix_of(const StoredTensor& tensor, std::size_t matrix) {
    const MatrixStack stack(tensor.meta.shape());
    return floats_of(tensor, matrix * stack.rows * stack.columns, stack.rows * stack.columns);
  }

  std::list<LowRank> changes_;
  std::mutex mutex_;
  std::list<std::shared_ptr<const Factors>> recent_;
};

namespace {

/// row += weights * right, whose rows lie `stride` apart. Four rows to a pass save loads and
/// stores.
void add_weighted_rows(std::span<const float> weights, const float* __restrict right,
                       std::size_t stride, float* __restrict row, std::size_t count) {
  std::size_t k = 0;
  for (; k + 4 <= weights.size(); k += 4, right += 4 * stride) {
    const float w[] = {weights[k], weights[k + 1], weights[k + 2], weights[k + 3]};
    for (std::size_t i = 0; i < count; ++i) {
      row[i] += (w[0] * right[i] + w[1] * right[stride + i]) +
                (w[2] * right[2 * stride + i] + w[3] * right[3 * stride + i]);
    }
  }
  for (; k < weights.size(); ++k, right += stride) {
    for (std::size_t i = 0; i < count; ++i) row[i] += weights[k] * right[i];
  }
}

}  // namespace

LowRank LowRank::transposed() const {
  return {bitlathe::transposed(right), bitlathe::transposed(left), scale};
}

std::shared_ptr<FactorCache> make_factor_cache() { return std::make_shared<FactorCache>(); }

StoredTensor plus_low_rank(StoredTensor weight, const LowRank& change,
                           std::shared_ptr<FactorCache> cache) {
  weight = as_f32(std::move(weight));
  const MatrixStack stack(weight.meta.shape());
  const std::size_t rank = change.left.meta.row_length();
  const LowRank* held = cache->hold(change);
  const auto fill = [=, read = std::move(weight.read), kept = std::move(cache)](
                        const Patch& patch, std::span<float> out) {
    read(patch.start(stack) * sizeof(float), std::as_writable_bytes(out));
    const auto factors = kept->get(held, patch.matrix);
    for (std::size_t row = 0; row < patch.rows; ++row) {
      add_weighted_rows({&factors->left[(patch.first_row + row) * rank], rank},
                        &factors->right[patch.first_column], stack.columns,
                        &out[row * patch.columns], patch.columns);
    }
  };
  return computed_by_patch(std::move(weight.name), weight.meta.shape(), fill);
}

StoredTensor with_row_lengths(StoredTensor matrix, StoredTensor lengths) {
  const std::size_t columns = matrix.meta.row_length();
  const auto fill = [columns, from = as_f32(matrix), wanted = as_f32(std::move(lengths))](
                        const Patch& patch, std::span<float> out) {
    const std::vector<float> rows =
        floats_of(from, patch.first_row * columns, patch.rows * columns);
    const std::vector<float> targets = floats_of(wanted, patch.first_row, patch.rows);
    for (std::size_t row = 0; row < patch.rows; ++row) {
      const std::span<const float> values(&rows[row * columns], columns);
      double squares = 0;
      for (const double value : values) squares += value * value;
      const auto factor = static_cast<float>(targets[row] / std::sqrt(squares));
      std::ranges::transform(values.subspan(patch.first_column, patch.columns),
                             &out[row * patch.columns], [&](float x) { return x * factor; });
    }
  };
  return computed_by_patch(std::move(matrix.name), matrix.meta.shape(), fill);
}

StoredTensor with_rows(StoredTensor matrix, const std::vector<std::size_t>& indices,
                       StoredTensor rows) {
  const std::size_t length = matrix.meta.shape()[0];
  std::map<std::size_t, std::size_t> sources;
  for (std::size_t i = 0; i < indices.size(); ++i) sources[indices[i]] = length + i;
  return gathered(concatenated({std::move(matrix), std::move(rows)}, 0), 0, length,
                  [=](std::size_t index) {
                    const auto next = sources.lower_bound(index);
                    if (next == sources.end()) return IndexRun{index, length - index};
                    return next->first == index ? IndexRun{next->second, 1}
                                                : IndexRun{index, next->first - index};
                  });
}

}  // namespace bitlathe
