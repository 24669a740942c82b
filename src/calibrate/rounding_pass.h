// The pass that rounds a language model's tensors with error feedback, a layer at a time. Each
// result is saved in the work folder, and what is there already is skipped.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "calibrate/calibration.h"
#include "engine/plan.h"

namespace bitlathe {

/// The names of the tensors that are to become blocks.
std::vector<std::string> rounded_names(const Plan& plan);

/// Stages, or chunks of text.
struct Interval {
  std::size_t first;
  std::size_t end;
};

/// Takes some chunks through the model, and saves their states before each of `stages`.
void save_states(const Calibration& calibration, Interval chunks,
                 std::span<const std::size_t> stages);

/// Rounds the tensors of some stages, starting from the last states that were saved before them.
void round_stages(const Plan& plan, const Calibration& calibration, Interval stages);

struct RoundedPlan {
  /// It says where each tensor's bytes are. A type may have changed.
  Plan plan;
  Coverage coverage;
  /// Those that were in the work folder already.
  std::size_t resumed_tensors;
};

/// `share_work` is called first, if any is left, and may have some of it done.
RoundedPlan round_tensors(Plan plan, const Calibration& calibration,
                          const std::function<void(Interval stages)>& share_work);

}  // namespace bitlathe
