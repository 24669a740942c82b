// Rounds the weights of one input site with error feedback.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "calibrate/site_inputs.h"
#include "codecs/codec.h"
#include "engine/plan.h"
#include "rounding/feedback_factor.h"

namespace bitlathe {

Damping damping_for(const StoredTensor& tensor);

/// Appends rows [first, first + count) of the tensor as floats.
void append_rows(const StoredTensor& tensor, std::size_t first, std::size_t count,
                 std::vector<float>& rows);

struct RoundingJob {
  const PlannedTensor* tensor;
  const Codec* codec;
  /// Other types, to be tried on some of the rows.
  std::span<const Codec* const> tried = {};
};

struct RoundedTensor {
  std::vector<std::byte> bytes;
  /// For each type that was tried, its loss over that of the job's own. The first includes the
  /// rounding of activations, if the inputs have measured it, and the second never does.
  std::vector<double> loss_ratios;
  /// The worst of its matrices' factors.
  FeedbackFactor::Quality quality = FeedbackFactor::Quality::Full;
};

/// Up to `workers` of the site's matrices are rounded at a time. A tensor may have several jobs.
/// Each result goes to `done` with its job's index, and no two of one tensor are held at once.
void round_site(const SiteInputs& inputs, std::span<const RoundingJob> jobs, std::size_t workers,
                const Context& context,
                const std::function<void(std::size_t job, RoundedTensor result)>& done);

/// RoundedTensor::loss_ratios for a tensor that has no Hessian, and is rounded block by block.
std::vector<double> plain_loss_ratios(const RoundingJob& job, const Context& context);

/// `dtype`, or a smaller one if llama.cpp would overflow on these inputs with it.
DType safe_type(DType dtype, const SiteInputs& inputs);

/// The most memory that each of those workers takes, beside the site's own and the results.
std::size_t rounding_bytes(const InputSite& site, int threads);

}  // namespace bitlathe
