// The pass that rounds matrices with separate scales, such as a checkpoint's, while the model runs
// in its GGUF form. As in rounding_pass.h, results are saved and not made twice.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "calibrate/rounding_pass.h"
#include "models/checkpoint_trace.h"

namespace bitlathe {

struct ScaledJob {
  PlannedTensor* tensor;
  /// Null if the model that runs has no such matrix.
  const MatrixPlace* place;
  /// Set by the pass: the largest magnitude that it multiplied, or 0 if it was never reached.
  float largest_input = 0;
};

/// Afterwards each tensor says where its bytes are. One with no Hessian gets only the search for
/// its scales.
RoundingSummary round_scaled_tensors(std::span<ScaledJob> jobs, const Calibration& calibration,
                                     std::vector<std::string>& warnings);

/// The largest magnitudes that a layer's attention stores, in keys and in values.
struct CacheRange {
  float keys = 0;
  float values = 0;
};

/// By layer, from one more pass through the model.
std::map<std::size_t, CacheRange> measure_caches(const Calibration& calibration);

}  // namespace bitlathe
