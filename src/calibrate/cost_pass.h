#pragma once

#include <vector>

#include "calibrate/calibration.h"
#include "codecs/codec.h"
#include "engine/plan.h"

namespace bitlathe {

/// For each tensor of a plan, the block types that it may get, and the KL divergence that each
/// adds.
using Candidates = std::vector<std::vector<const Codec*>>;
using Costs = std::vector<std::vector<double>>;

/// One pass through the model. The result is saved in the work folder, and taken from there if it
/// is there already.
Costs measure_costs(const Plan& plan, const Candidates& candidates, const Calibration& calibration);

}  // namespace bitlathe
