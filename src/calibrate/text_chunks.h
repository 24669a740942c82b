#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "calibrate/model_pool.h"

namespace bitlathe {

/// Pieces of text that are each run on their own, as llama-imatrix and llama-perplexity cut them.
using TextChunks = std::vector<std::vector<Token>>;

inline constexpr std::size_t kDefaultTokens = 16'384;

/// The word for text that the model writes itself, in place of a file's name.
inline constexpr std::string_view kOwnText = "auto";

/// The UTF-8 text of a file, as much as `tokens` tokens could need, without a BOM and with "\n".
std::string read_text(const std::filesystem::path& path, std::size_t tokens);

/// Up to `most` chunks. Fewer than `least` is an error, which calls the text `name`.
TextChunks cut_text(const LlamaModel& model, const std::string& text, std::string_view name,
                    std::size_t least, std::size_t most);

/// `count` chunks that the model writes itself, with fixed seeds, in about `spare_bytes`.
TextChunks sample_text(const ModelPool& pool, std::size_t count, std::size_t spare_bytes,
                       const Context& context);

/// Whole chunks of `tokens`, each starting as the model expects.
TextChunks cut_tokens(const LlamaModel& model, std::span<const Token> tokens);

}  // namespace bitlathe
