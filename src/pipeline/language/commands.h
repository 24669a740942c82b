// `calibrate` and `compare` on language models.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>

#include "bitlathe/context.h"
#include "bitlathe/report.h"

namespace bitlathe {

/// Text to run a model on: a file, or "auto". With 0 tokens, the default number.
struct TextRequest {
  std::string source;
  std::size_t tokens;
};

/// Writes an imatrix.
Report calibrate_language_model(const std::string& input, const TextRequest& text,
                                const std::filesystem::path& output, const Context& context);

/// How the predictions differ.
Record compare_language_models(const std::string& original, const std::string& quantized,
                               const TextRequest& text, const Context& context);

}  // namespace bitlathe
