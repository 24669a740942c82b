#pragma once

#include <llama.h>

#include <memory>

#include "runtimes/llama_vocabulary.h"

namespace bitlathe {

/// `model` must outlive it, and may have been loaded without its weights.
std::unique_ptr<LlamaVocabulary> make_vocabulary(const llama_model* model);

}  // namespace bitlathe
