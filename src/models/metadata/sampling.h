#pragma once

#include "files/gguf/gguf.h"
#include "models/model_config.h"

namespace bitlathe {

/// Adds the sampling defaults of generation_config.json, and warns of those that GGUF cannot hold.
void describe_sampling(const ModelConfig& config, GgufModel& model);

}  // namespace bitlathe
