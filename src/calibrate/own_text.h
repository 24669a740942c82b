#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "calibrate/text_source.h"

namespace bitlathe {

/// `count` chunks that the model writes itself, with fixed seeds. Half of a chat model's text is
/// conversations, in which it writes the user's turns too.
TextChunks write_own_text(std::size_t count, std::size_t chunk_tokens,
                          const LlamaVocabulary& vocabulary, const TextWriter& write,
                          std::vector<std::string>& warnings);

}  // namespace bitlathe
