// Which tokens go around a text, and which end a model's turn.
#pragma once

#include <cstdint>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "files/gguf/gguf_metadata.h"
#include "models/tokenizers/tokenizer_files.h"
#include "models/tokenizers/vocabulary.h"

namespace bitlathe {

/// The texts are those of the vocabulary, which must not change meanwhile.
using TokenIds = std::unordered_map<std::string_view, std::uint32_t>;

/// What the tokenizer's main file says about the tokens around a text.
struct Framing {
  /// That of a tokenizer.json.
  Json post_processor = {};
  /// Whether a BOS is added where no setting says.
  bool adds_bos = false;
  /// Whether a text goes between CLS and SEP, as for every encoder.
  bool is_encoder = false;
};

/// Sets the keys of special tokens, and gives those tokens their type.
void describe_special_tokens(TokenizerFiles& files, const Framing& framing, const TokenIds& ids,
                             Vocabulary& vocabulary, GgufMetadata& metadata);

}  // namespace bitlathe
