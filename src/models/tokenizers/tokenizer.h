#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "files/gguf/gguf.h"
#include "models/model_config.h"

namespace bitlathe {

/// Adds the tokenizer.* keys for a checkpoint: tokens, special ids and chat templates. The files
/// that were read, and any warnings, are added too.
void describe_tokenizer(const ModelConfig& config, GgufModel& model);

/// Sets tokenizer.chat_template, or for any other name than "default", the key of that name.
void add_chat_template(GgufMetadata& metadata, std::string_view name, std::string_view text);

/// The id of a token among those that describe_tokenizer has added.
std::optional<std::uint32_t> find_token(const GgufMetadata& metadata, std::string_view text);

}  // namespace bitlathe
