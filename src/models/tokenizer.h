#pragma once

#include <filesystem>

#include "files/gguf/gguf.h"
#include "models/model_config.h"

namespace bitlathe {

/// Adds the tokenizer.* keys for the checkpoint in `folder`: tokens, special ids and chat
/// templates. The files that were read, and any warnings, are added too.
void describe_tokenizer(const std::filesystem::path& folder, const ModelConfig& config,
                        GgufModel& model);

}  // namespace bitlathe
