#include "calibrate/tensor_rounder.h"

#include <algorithm>
#include <cmath>
#include <mutex>
#include <numeric>
#include <optional>

#include "bitlathe/error_measures.h"
#include "core/parallel.h"
#include "engine/execute.h"
#include "engine/strips.h"
#include "models/roles.h"
#include "rounding/error_feedback.h"

namespace bitlathe {
namespace {

constexpr std::size_t kRows = kPanelRows;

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

/// The job's own type comes last.
std::vector<const Codec*> codecs_of(const RoundingJob& job) {
  std::vector<const Codec*> codecs(job.tried.begin(), job.tried.end());
  codecs.push_back(job.codec);
  return codecs;
}

ActOrder act_order_of(const RoundingJob& job) {
  std::vector<const BlockFormat*> formats;
  for (const Codec* codec : codecs_of(job)) formats.push_back(codec->block_format);
  return act_order_for(formats);
}

/// Indices of jobs, with no tensor twice in a batch. Jobs that can share a factor are neighbours.
std::vector<std::vector<std::size_t>> batches_of(std::span<const RoundingJob> jobs) {
  std::vector<std::size_t> order(jobs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t i) {
    return std::pair(act_order_of(jobs[i]).runs, jobs[i].codec->dtype);
  });
  std::vector<std::vector<std::size_t>> batches;
  for (const std::size_t job : order) {
    const auto shares_tensor = [&](std::size_t i) { return jobs[i].tensor == jobs[job].tensor; };
    if (batches.empty() || std::ranges::any_of(batches.back(), shares_tensor))
      batches.emplace_back();
    batches.back().push_back(job);
  }
  return batches;
}

/// Keeps the last factor of one Hessian, which the weights of a site can often share.
class Factors {
 public:
  Factors(std::shared_ptr<const Hessian> hessian, const Context& context)
      : hessian_(std::move(hessian)), context_(context) {}

  /// Null if there is no Hessian.
  const FeedbackFactor* for_job(const RoundingJob& job) {
    if (!hessian_) return nullptr;
    const std::pair key(act_order_of(job), damping_for(*job.tensor->source));
    if (!factor_ || key != key_) factor_.emplace(*hessian_, key.first, context_, key.second);
    key_ = key;
    return &*factor_;
  }

 private:
  std::shared_ptr<const Hessian> hessian_;
  const Context& context_;
  std::pair<ActOrder, Damping> key_;
  std::optional<FeedbackFactor> factor_;
};

/// Rows [first, first + count) of a tensor.
struct MatrixRows {
  MatrixRows(const StoredTensor& tensor, std::size_t matrices, std::size_t matrix)
      : count(tensor.meta.numel() / tensor.meta.row_length() / matrices), first(matrix * count) {}

  std::size_t count;
  std::size_t first;
};

void round_matrix(const RoundingJob& job, MatrixRows matrix, const FeedbackFactor* factor,
                  std::span<std::byte> out, const Context& context) {
  const StoredTensor& source = *job.tensor->source;
  parallel_for(context, matrix.count, kRows, [&](std::size_t begin, std::size_t end) {
    const std::size_t first = (matrix.first + begin) * source.meta.row_length();
    std::vector<float> rows;
    std::vector<std::byte> encoded;
    append_rows(source, matrix.first + begin, end - begin, rows);
    require_encodable(source, first, rows, *job.codec);
    encode_rows(*job.tensor, *job.codec, factor, rows, encoded);
    std::ranges::copy(encoded, &out[job.codec->row_bytes(first)]);
  });
}

std::vector<double> loss_ratios(const RoundingJob& job, MatrixRows matrix,
                                const FeedbackFactor* factor, const ActivationRounding* activations,
                                const Context& context) {
  std::vector<float> rows;
  const std::size_t count = std::min(matrix.count, kRows);
  // The odd step keeps the sample from falling on one place in every attention head.
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t gap = matrix.count / count;
    append_rows(*job.tensor->source, matrix.first + i * gap + i * 7 % gap, 1, rows);
  }
  const std::vector<const Codec*> codecs = codecs_of(job);
  std::vector<double> losses(codecs.size());
  parallel_for(context, codecs.size(), 1, [&](std::size_t i, std::size_t) {
    std::vector<std::byte> encoded;
    losses[i] = encode_rows(*job.tensor, *codecs[i], factor, rows, encoded);
  });
  const double own = std::max(losses.back(), 1e-30);
  losses.pop_back();
  for (std::size_t i = 0; i < losses.size(); ++i) {
    if (factor != nullptr && activations != nullptr)
      losses[i] += activations->loss(codecs[i]->block_values, rows) / factor->unit();
    losses[i] /= own;
  }
  return losses;
}

}  // namespace

// Users' text is far more varied than a few thousand tokens of calibration, which leave most
// directions with less than their due. So every direction gets a large floor.
Damping damping_for(const StoredTensor& tensor) {
  // A tied embedding is also looked up, and there its own error counts.
  const double typical = GgufRoles::is_token_table(tensor.name) ? 0.3 : 0.02;
  return {.own = {0.01, 0}, .typical = typical, .unexplained = {0.5, 11}};
}

void append_rows(const StoredTensor& tensor, std::size_t first, std::size_t count,
                 std::vector<float>& rows) {
  const std::size_t columns = tensor.meta.row_length();
  std::vector<std::byte> stored;
  read_strip(tensor, {0, first * columns, count * columns}, stored);
  rows.resize(rows.size() + count * columns);
  codec_of(tensor.meta.dtype()).decode(stored.data(), std::span(rows).last(count * columns));
}

void round_site(const SiteInputs& inputs, std::span<const RoundingJob> jobs, std::size_t workers,
                const Context& context,
                const std::function<void(std::size_t, RoundedTensor)>& done) {
  const std::size_t matrices = inputs.site().matrices;
  std::vector<RoundedTensor> results(jobs.size());
  // Experts have too many factors to keep.
  std::optional<Factors> kept;
  if (matrices == 1) kept.emplace(inputs.hessian(0), context);
  std::mutex mutex;
  for (const std::vector<std::size_t>& batch : batches_of(jobs)) {
    for (const std::size_t i : batch)
      results[i].bytes.resize(jobs[i].codec->row_bytes(jobs[i].tensor->source->meta.numel()));
    for_each_on_workers(context, {}, matrices, workers, [&](std::size_t matrix, std::size_t) {
      std::optional<Factors> own;
      Factors& factors = kept ? *kept : own.emplace(inputs.hessian(matrix), context);
      for (const std::size_t i : batch) {
        const MatrixRows rows(*jobs[i].tensor->source, matrices, matrix);
        const FeedbackFactor* factor = factors.for_job(jobs[i]);
        round_matrix(jobs[i], rows, factor, results[i].bytes, context);
        // The busiest expert stands for all.
        if (!jobs[i].tried.empty() && matrix == inputs.busiest_matrix())
          results[i].loss_ratios =
              loss_ratios(jobs[i], rows, factor, inputs.activation_rounding(), context);
        const std::scoped_lock lock(mutex);
        if (factor != nullptr) results[i].quality = std::max(results[i].quality, factor->quality());
      }
    });
    for (const std::size_t i : batch) done(i, std::move(results[i]));
  }
}

std::vector<double> plain_loss_ratios(const RoundingJob& job, const Context& context) {
  return loss_ratios(job, {*job.tensor->source, 1, 0}, nullptr, nullptr, context);
}

DType safe_type(DType dtype, const SiteInputs& inputs) {
  // For types with an offset, llama.cpp keeps the sum of each 32 inputs in f16. Half of its range
  // is left for text that calibration did not see.
  if (inputs.largest_block_sum() < codec_of(DType::F16).largest / 2) return dtype;
  return dtype == DType::Q4_1 ? DType::Q4_0 : dtype == DType::Q5_1 ? DType::Q5_0 : dtype;
}

std::size_t rounding_bytes(const InputSite& site, int threads) {
  // The factor; an expert's Hessian, and the inputs that it is made from; and for each thread rows
  // as stored, as floats, transposed and encoded.
  const std::size_t width = feedback_width(site.columns);
  const std::size_t rows = width + (site.matrices > 1 ? width + 1024 : 0) +
                           static_cast<std::size_t>(threads) * 4 * kRows;
  return rows * site.columns * sizeof(float);
}

}  // namespace bitlathe
