// The pass that rounds a language model's tensors with error feedback, a layer at a time. Each
// result is saved in the work folder, and what is there already is skipped.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "calibrate/calibration.h"
#include "engine/plan.h"
#include "rounding/feedback_factor.h"

namespace bitlathe {

/// A tensor, by its index in the model, and a block type. Every plan with that pair shares one
/// result.
struct TensorRounding {
  std::size_t tensor;
  DType dtype;

  auto operator<=>(const TensorRounding&) const = default;
};

/// Each once. The plans have the same sources.
std::vector<TensorRounding> roundings_of(std::span<Plan* const> plans);

/// Here and below, `plan` gives the tensors' sources, and may have any types.
Workload workload_for(const Plan& plan, std::span<const TensorRounding> roundings);

/// Takes the text through the model, from the last saved states that serve, and shows what each
/// watched site saw.
void visit_sites(const Calibration& calibration, const LlamaGraph& graph, const Watched& watched,
                 const std::function<void(const SiteInputs&)>& visit);

void warn_of_quality(FeedbackFactor::Quality quality, std::string_view tensor,
                     std::vector<std::string>& warnings);
void announce_resuming(std::size_t done, std::size_t all, const Context& context);

/// Stages, or chunks of text.
struct Interval {
  std::size_t first;
  std::size_t end;
};

/// Takes some chunks through the model, and saves their states before each of `stages`.
void save_states(const Calibration& calibration, Interval chunks,
                 std::span<const std::size_t> stages);

/// Rounds the tensors of some stages, starting from the last states that were saved before them.
void round_stages(const Plan& plan, std::span<const TensorRounding> roundings,
                  const Calibration& calibration, Interval stages);

struct RoundingSummary {
  Coverage coverage;
  /// The results that were in the work folder already.
  std::size_t resumed_tensors;

  [[nodiscard]] Record fields(const Calibration& calibration, bool measured_costs) const;
};

/// Afterwards the plans say where each tensor's bytes are, and a type may have changed.
/// `share_work` is called first, if any work is left, and may have some of it done.
RoundingSummary round_tensors(std::span<Plan* const> plans, const Calibration& calibration,
                              const std::function<void(Interval stages)>& share_work);

}  // namespace bitlathe
