#include "calibrate/text_chunks.h"

#include <algorithm>
#include <locale>

#include "core/fail.h"
#include "core/parallel.h"
#include "core/sizes.h"
#include "core/text.h"
#include "files/io/input_file.h"

namespace bitlathe {
namespace {

// Real text has about four.
constexpr std::size_t kBytesPerToken = 16;
// Each step of sampling reads every weight, so many short texts cost much less than a few long
// ones.
constexpr std::size_t kSampledTokens = 128;
constexpr std::size_t kMostSampledAtOnce = 80;

std::size_t valid_utf8_length(std::string_view text) {
  std::mbstate_t state = {};
  const auto* start = reinterpret_cast<const char8_t*>(text.data());
  return std::use_facet<std::codecvt<char32_t, char8_t, std::mbstate_t>>(std::locale::classic())
      .length(state, start, start + text.size(), text.size());
}

}  // namespace

std::string read_text(const std::filesystem::path& path, std::size_t tokens) {
  const InputFile file(path);
  std::string text =
      file.head(std::min<std::size_t>(tokens, INT32_MAX / 2 / kBytesPerToken) * kBytesPerToken);
  const std::size_t valid = std::min(valid_utf8_length(text), text.find('\0'));
  // Reading may have stopped within a character.
  if (valid + (text.size() < file.size() ? 3 : 0) < text.size()) {
    fail(ErrorCode::BadFile,
         "{} is not UTF-8 text, from byte {} on; save it as plain text in UTF-8", path.string(),
         valid);
  }
  text.resize(valid);
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return replaced(replaced(text, "\r\n", "\n"), "\r", "\n");
}

TextChunks cut_tokens(const LlamaModel& model, std::span<const Token> tokens) {
  TextChunks chunks;
  for (; tokens.size() >= model.chunk_tokens(); tokens = tokens.subspan(model.chunk_tokens())) {
    const std::span<const Token> chunk = tokens.first(model.chunk_tokens());
    chunks.emplace_back(chunk.begin(), chunk.end()).front() =
        model.leading_token().value_or(chunk.front());
  }
  return chunks;
}

TextChunks cut_text(const LlamaModel& model, const std::string& text, std::string_view name,
                    std::size_t least, std::size_t most) {
  const std::vector<Token> tokens = model.tokenize(text);
  if (tokens.size() < least * model.chunk_tokens()) {
    fail(ErrorCode::BadFile,
         "{} has {} tokens, and at least {} are needed; give a longer text, or \"{}\" for text "
         "that the model writes itself",
         name, tokens.size(), least * model.chunk_tokens(), kOwnText);
  }
  return cut_tokens(model,
                    std::span(tokens).first(std::min(tokens.size(), most * model.chunk_tokens())));
}

TextChunks sample_text(const ModelPool& pool, std::size_t count, std::size_t spare_bytes,
                       const Context& context) {
  const std::size_t length = std::min(kSampledTokens, pool[0].chunk_tokens());
  const std::size_t sequences = divide_up(count * pool[0].chunk_tokens(), length);
  const std::size_t affordable = spare_bytes / pool.size() / pool[0].bytes_per_sampled_sequence();
  const std::size_t batches =
      divide_up(sequences, std::clamp<std::size_t>(affordable, 1, kMostSampledAtOnce));
  std::vector<Token> tokens(sequences * length);
  for_each_on_workers(
      context, "writing text", batches, pool.size(), [&](std::size_t batch, std::size_t copy) {
        const std::size_t first = sequences * batch / batches;
        const std::size_t end = sequences * (batch + 1) / batches;
        pool[copy].sample(first, length,
                          std::span(tokens).subspan(first * length, (end - first) * length));
      });
  return cut_tokens(pool[0], tokens);
}

}  // namespace bitlathe
