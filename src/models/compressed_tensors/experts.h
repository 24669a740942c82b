// Loaders take quantized experts only one by one, and checkpoints may store a layer's all together.
#pragma once

#include <string_view>
#include <vector>

#include "files/stored/stored_tensor.h"

namespace bitlathe {

/// Whether it holds a weight of several experts.
bool is_expert_stack(const StoredTensor& tensor);

/// Replaces such tensors with a view for each expert and projection, under the names that loaders
/// look for. Does nothing for a family whose experts transformers loads in no such form.
void split_experts(std::string_view model_type, std::vector<StoredTensor>& tensors);

}  // namespace bitlathe
