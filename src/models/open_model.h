// From what a user names as INPUT to something to read.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "bitlathe/context.h"
#include "files/gguf/gguf.h"

namespace bitlathe {

/// A local path as it is. For hf://ORG/NAME[@REVISION][/FILE], the file (with its other parts) or
/// the folder of the checkpoint in the Hub's cache, after fetching what is missing there.
std::filesystem::path resolve_input(std::string_view input, const Context& context);

/// For a checkpoint on the Hub: also its licence, its code, and other files that are not weights.
void fetch_companion_files(std::string_view input, const Context& context);

/// What may be asked of a checkpoint, and not of a GGUF file.
struct ConversionOptions {
  /// PEFT adapters to merge, in order: each a folder, a file in it, or an hf:// address.
  std::vector<std::string> adapters = {};
  /// Whether to convert the vision tower too.
  bool projector = false;
};

struct LanguageModel {
  GgufModel text;
  /// Present if it was asked for.
  std::optional<GgufModel> projector = {};
};

/// Opens a GGUF file, or presents a checkpoint as one: its folder, a file in it, or its hf://
/// address. A checkpoint that cannot be converted is refused before its weights are fetched.
LanguageModel open_language_model(std::string_view input, const ConversionOptions& options,
                                  const Context& context);
GgufModel open_language_model(std::string_view input, const Context& context);

}  // namespace bitlathe
