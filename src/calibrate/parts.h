// Rounding, cut into parts that other machines can do. They share only the work folder.
//
// First, each part takes some chunks of text through the model, and saves their states at a few
// depths. Then each takes all of those states at one depth, and rounds the layers up to the next.
// A part can be done twice, or not at all: the run itself does whatever is missing afterwards.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "bitlathe/cluster.h"
#include "calibrate/rounding_pass.h"

namespace bitlathe {

/// `model` is its model_checksum.
void share_rounding(const std::vector<TensorRounding>& roundings, const Calibration& calibration,
                    Interval stages, std::uint64_t model, const Cluster& cluster);

/// `plan` has the run's tensors, in any types.
void do_part(std::string_view part, const GgufModel& model, Plan plan,
             const CalibrationRecipe& recipe, bool smooths, const std::filesystem::path& output,
             const Context& context);

}  // namespace bitlathe
