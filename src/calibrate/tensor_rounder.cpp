#include "calibrate/tensor_rounder.h"

#include <algorithm>
#include <cmath>

#include "bitlathe/error_measures.h"
#include "core/parallel.h"
#include "engine/execute.h"
#include "engine/strips.h"
#include "models/roles.h"
#include "rounding/error_feedback.h"

namespace bitlathe {
namespace {

constexpr std::size_t kRows = kPanelRows;
// An embedding that is also the output layer is looked up as well, and there its own error counts.
constexpr float kLookupShare = 0.3F;

/// Appends rows [first, first + count) of the tensor as floats.
void append_rows(const StoredTensor& tensor, std::size_t first, std::size_t count,
                 std::vector<float>& rows) {
  const std::size_t columns = tensor.meta.row_length();
  std::vector<std::byte> stored;
  read_strip(tensor, {0, first * columns, count * columns}, stored);
  rows.resize(rows.size() + count * columns);
  codec_of(tensor.meta.dtype()).decode(stored.data(), std::span(rows).last(count * columns));
}

/// Returns the loss.
double encode_rows(const PlannedTensor& tensor, const Codec& codec, const FeedbackFactor* factor,
                   std::span<const float> rows, std::vector<std::byte>& encoded) {
  encoded.resize(codec.row_bytes(rows.size()));
  if (factor != nullptr) return round_to_blocks(*codec.block_format, *factor, rows, encoded.data());
  codec.encode({rows, tensor.importance}, encoded.data());
  std::vector<float> restored(rows.size());
  codec.decode(encoded.data(), restored);
  ErrorMeasures measures;
  measures.add(rows, restored);
  return std::pow(measures.rmse(), 2);
}

}  // namespace

std::size_t TensorRounder::bytes_for(std::size_t columns, int threads) {
  // The factor, and for each thread rows as stored, as floats, transposed and encoded.
  return (columns + static_cast<std::size_t>(threads) * 4 * kRows) * columns * sizeof(float);
}

const FeedbackFactor* TensorRounder::factor_for(const PlannedTensor& tensor, std::size_t matrix,
                                                const ActOrder& order) {
  if (site_ == nullptr || site_->hessians[matrix].num_samples() == 0) return nullptr;
  const FactorKey key{matrix, order,
                      GgufRoles::is_token_table(tensor.source->name) ? kLookupShare : 0};
  if (key != key_) {
    factor_.emplace(site_->hessians[matrix], order, key.plain_share);
    key_ = key;
    quality_ = std::max(quality_, factor_->quality());
  }
  return &*factor_;
}

void TensorRounder::round(const PlannedTensor& tensor, const Codec& codec, const ActOrder& order,
                          const Sink& sink) {
  const StoredTensor& source = *tensor.source;
  const std::size_t columns = source.meta.row_length();
  const std::size_t matrices = site_ != nullptr ? site_->matrices : 1;
  const std::size_t rows_each = source.meta.numel() / columns / matrices;
  for (std::size_t matrix = 0; matrix < matrices; ++matrix) {
    const FeedbackFactor* factor = factor_for(tensor, matrix, order);
    parallel_for(context_, rows_each, kRows, [&](std::size_t begin, std::size_t end) {
      const std::size_t first = matrix * rows_each + begin;
      std::vector<float> rows;
      std::vector<std::byte> encoded;
      append_rows(source, first, end - begin, rows);
      require_encodable(source, first * columns, rows, codec);
      encode_rows(tensor, codec, factor, rows, encoded);
      sink(first * columns, encoded);
    });
  }
}

std::vector<double> TensorRounder::sample_losses(const PlannedTensor& tensor,
                                                 std::span<const Codec* const> codecs,
                                                 const ActOrder& order) {
  std::size_t matrix = 0;
  std::size_t rows_each = tensor.source->meta.numel() / tensor.source->meta.row_length();
  if (site_ != nullptr) {
    // The busiest expert stands for all.
    matrix = static_cast<std::size_t>(
        std::ranges::max_element(site_->hessians, {}, &Hessian::num_samples) -
        site_->hessians.begin());
    rows_each /= site_->matrices;
  }
  std::vector<float> rows;
  const std::size_t count = std::min(rows_each, kRows);
  // The odd step keeps the sample from falling on one place in every attention head.
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t gap = rows_each / count;
    append_rows(*tensor.source, matrix * rows_each + i * gap + i * 7 % gap, 1, rows);
  }
  const FeedbackFactor* factor = factor_for(tensor, matrix, order);
  std::vector<double> losses(codecs.size());
  parallel_for(context_, codecs.size(), 1, [&](std::size_t i, std::size_t) {
    std::vector<std::byte> encoded;
    losses[i] = encode_rows(tensor, *codecs[i], factor, rows, encoded);
  });
  return losses;
}

}  // namespace bitlathe
