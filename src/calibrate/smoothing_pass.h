// Smoothing, from a short run of the model before it is calibrated.
#pragma once

#include <cstddef>

#include "calibrate/calibration.h"
#include "engine/plan.h"
#include "models/smoothing.h"

namespace bitlathe {

/// The first chunks of the text, which serve.
std::size_t smoothing_chunks(std::size_t chunks);

/// It is kept in the work folder, where the other machines of a cluster find it.
SmoothingExponents measure_smoothing(const Calibration& calibration);

/// The same plan, for the smoothed tensors if there are any.
Plan smoothed_plan(Plan plan, const SmoothedTensors* smoothed);

}  // namespace bitlathe
