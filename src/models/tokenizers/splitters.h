// The ways of splitting text that llama.cpp has for byte-level BPE, known by what they do.
#pragma once

#include <string>
#include <string_view>

#include "models/tokenizers/vocabulary.h"

namespace bitlathe {

/// A step of a pre-tokenizer, in a form that is the same for all spellings of it.
std::string describe_step(const Json& step);
/// The step that splits by a regular expression.
std::string describe_split(std::string_view expression);
/// The step that turns characters into bytes.
inline constexpr std::string_view kBytesStep = "Bytes; ";

/// llama.cpp's name for `steps`, which follow one another. With `ignores_merges`, a word that is a
/// token is taken whole. The vocabulary must be complete. A refusal names `source`.
std::string_view find_splitter(std::string_view steps, bool ignores_merges,
                               const Vocabulary& vocabulary, const Json& source);

}  // namespace bitlathe
