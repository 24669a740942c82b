#pragma once

#include "models/families/parts/decoder.h"

namespace bitlathe::families {

/// Does what add_head does. A reranker or classifier also gets its head in cls.output, whose
/// softmax llama.cpp takes at the last token, and the prompt that llama-server puts a pair in.
void add_qwen_heads(const Conversion& c, const Decoder& d);

}  // namespace bitlathe::families
