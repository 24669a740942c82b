// From what a user names as INPUT to something to read.
#pragma once

#include <filesystem>
#include <string_view>

#include "bitlathe/context.h"
#include "files/gguf/gguf.h"

namespace bitlathe {

/// A local path as it is. For hf://ORG/NAME[@REVISION][/FILE], the file (with its other parts) or
/// the folder of the checkpoint in the Hub's cache, after fetching what is missing there.
std::filesystem::path resolve_input(std::string_view input, const Context& context);

/// Opens a GGUF file, or presents a checkpoint as one: its folder, a file in it, or its hf://
/// address. A checkpoint that cannot be converted is refused before its weights are fetched.
GgufModel open_language_model(std::string_view input, const Context& context);

}  // namespace bitlathe
