// The vision tower of Qwen3-VL and Qwen3.5. In Qwen3-VL, some of its inner layers have mergers of
// their own ("deepstack"), whose outputs are added to the first layers of the text model.
#pragma once

#include <cstddef>

#include "models/conversion.h"

namespace bitlathe::families {

std::size_t count_deepstack_layers(const ModelConfig& config);

void convert_qwen3_vl_projector(Conversion& c);
void convert_qwen3_5_projector(Conversion& c);

}  // namespace bitlathe::families
