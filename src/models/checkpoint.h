// A Hugging Face checkpoint, presented as the GGUF model that llama.cpp would run.
#pragma once

#include <filesystem>
#include <functional>

#include "files/gguf/gguf.h"

namespace bitlathe {

/// Tensors stay in the checkpoint's files until they are read. `fetch_weights` is called once the
/// config and the tokenizer have been accepted, and before any weights are looked for.
GgufModel read_checkpoint(const std::filesystem::path& folder,
                          const std::function<void()>& fetch_weights = {});

}  // namespace bitlathe
