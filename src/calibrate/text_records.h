// The forms in which data sets hold a text or a conversation: OpenAI's, ShareGPT's, Alpaca's,
// TRL's.
#pragma once

#include <cstddef>
#include <span>

#include "calibrate/text_file.h"
#include "files/io/json.h"

namespace bitlathe {

/// Whether it is one turn of a conversation.
bool is_turn(const Json& value);
/// Whether an object has the keys of one of those forms.
bool is_text_record(const Json& value);

TextRecord text_record(const Json& value, std::size_t line);
TextRecord conversation_record(std::span<const Json> turns, std::size_t line);

}  // namespace bitlathe
