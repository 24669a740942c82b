// Which block types can hold a tensor that was trained on a grid of levels, and saved as floats.
#pragma once

#include <vector>

#include "engine/plan.h"

namespace bitlathe {

/// Those that most of llama.cpp's back ends run come first.
using LosslessTypes = std::vector<DType>;

/// Judged by a few rows. Empty for all but such tensors, and quickly so.
LosslessTypes lossless_types(const StoredTensor& tensor);

/// Has the tensor keep its levels, if its type is one of `types`. If it is not, and `may_change`,
/// it gets the first of them that is no larger.
void keep_trained_levels(const LosslessTypes& types, bool may_change, PlannedTensor& tensor);

}  // namespace bitlathe
