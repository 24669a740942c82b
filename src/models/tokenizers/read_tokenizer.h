#pragma once

#include "models/tokenizers/special_tokens.h"

namespace bitlathe {

/// Fills `vocabulary` from the best file that there is, and from the settings beside it.
Framing read_tokenizer(TokenizerFiles& files, Vocabulary& vocabulary);

}  // namespace bitlathe
