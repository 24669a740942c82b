// The steps of calibrating a language model. The first two need each tensor's Hessian, and gather
// as many in a pass over the text as memory holds. They save each tensor's result in the work
// folder, and skip those that are there.
#pragma once

#include <set>

#include "calibrate/runner.h"
#include "codecs/codec.h"
#include "diagnosis/outcomes.h"
#include "engine/plan.h"

namespace bitlathe {

/// What the passes so far have found. One step hands it to the next, which reuses the Hessians.
struct Passes {
  std::vector<InputSite> sites;
  std::size_t count = 0;
  std::size_t resumed_tensors = 0;
  Coverage coverage = {};
  std::set<std::string> warnings = {};
};

/// For each tensor of a plan, the block types that it may get, and the KL divergence that each
/// adds.
using Candidates = std::vector<std::vector<const Codec*>>;
using Costs = std::vector<std::vector<double>>;

std::pair<Costs, Passes> measure_costs(const Plan& plan, const Candidates& candidates,
                                       const Runner& runner, Passes passes, const WorkFolder& work,
                                       const Context& context);

/// Rounds the tensors of block types with error feedback. The plan then says where their bytes are.
std::pair<Plan, Passes> round_tensors(Plan plan, const Runner& runner, Passes passes,
                                      const WorkFolder& work, const Context& context);

/// Compares the finished file with the model, on text that calibration did not see. Any `outcomes`
/// get their divergences.
Record evaluate(const std::filesystem::path& quantized, Runner runner, const Passes& passes,
                std::span<Outcome> outcomes, const Context& context);

}  // namespace bitlathe
