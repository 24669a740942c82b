#include "calibrate/text_source.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "calibrate/own_text.h"
#include "calibrate/token_stream.h"
#include "core/fail.h"
#include "core/sizes.h"

namespace bitlathe {
namespace {

// Real text has about four.
constexpr std::size_t kBytesPerToken = 16;

/// One source's part of the text.
struct Share {
  std::string name;
  /// Empty for the model's own text, which never runs out and is written last.
  std::optional<TokenStream> stream = {};
  TextChunks chunks = {};
  std::size_t held_out = 0;

  bool grow() {
    std::optional chunk = stream ? stream->next_chunk() : std::vector<Token>();
    if (chunk) chunks.push_back(std::move(*chunk));
    return chunk.has_value();
  }
};

/// Files that cannot fill a chunk are joined, and share as one.
std::vector<Share> shares_of(const TextSource& source, const LlamaVocabulary& vocabulary,
                             std::size_t chunk_tokens, const FileTokenizer& tokenizer) {
  std::vector<Share> shares;
  std::vector<const TextFile*> short_files;
  std::vector<std::string_view> short_names;
  for (const TextFile& file : source.files()) {
    TokenStream stream({&file}, tokenizer, vocabulary.leading_token(), chunk_tokens);
    if (stream.has_chunk()) {
      shares.push_back({file.name, std::move(stream)});
    } else {
      short_files.push_back(&file);
      short_names.push_back(file.name);
    }
  }
  if (!short_files.empty()) {
    shares.push_back(
        {fmt::to_string(fmt::join(short_names, ", ")),
         TokenStream(short_files, tokenizer, vocabulary.leading_token(), chunk_tokens)});
  }
  if (source.names_own_text()) shares.push_back({std::string(kOwnText)});
  return shares;
}

/// Gives each a chunk in turn, until they have `most` or have run out. Returns how many they have.
std::size_t deal_chunks(std::span<Share> shares, std::size_t most) {
  std::size_t total = 0;
  for (std::size_t before = SIZE_MAX; total != before;) {
    before = total;
    for (Share& share : shares) total += total < most && share.grow() ? 1 : 0;
  }
  return total;
}

/// Takes the last chunk of each in turn. A share's only one goes when no other has any to spare.
void hold_out_chunks(std::span<Share> shares, std::size_t count) {
  for (; count != 0; --count) {
    const auto claim = [](const Share& share) {
      return std::pair(2 - std::min<std::size_t>(share.chunks.size() - share.held_out, 2),
                       share.held_out);
    };
    ++std::ranges::min_element(shares, {}, claim)->held_out;
  }
}

/// Text that follows on from the calibration's has its subjects and words, and would flatter the
/// result. So the held-out chunks are spread over the rest of what was read, up to its end.
void spread_held_out(Share& share) {
  if (!share.stream || share.held_out == 0) return;
  const std::size_t first = share.chunks.size() - share.held_out;
  while (share.grow()) {
  }
  const std::size_t rest = share.chunks.size() - first;
  for (std::size_t i = 0; i < share.held_out; ++i)
    share.chunks[first + i].swap(share.chunks[first + (i + 1) * rest / share.held_out - 1]);
  share.chunks.resize(first + share.held_out);
}

[[noreturn]] void fail_too_short(std::span<const Share> shares, std::size_t needed) {
  std::vector<std::string_view> names;
  std::size_t tokens = 0;
  for (const Share& share : shares) {
    names.push_back(share.name);
    tokens += share.stream ? share.stream->tokens_read() : 0;
  }
  fail(ErrorCode::BadFile,
       "{:.500} has {} tokens, and at least {} are needed{}; give a longer text, a smaller "
       "--context, or \"{}\" for text that the model writes itself",
       fmt::to_string(fmt::join(names, " with ")), tokens, needed,
       shares.size() > 1 ? " in whole chunks" : "", kOwnText);
}

/// The sources take turns, so that the first few chunks are a fair sample too.
void interleave_chunks(std::span<Share> shares, ChunkedText& text) {
  std::size_t longest = 0;
  for (const Share& share : shares) longest = std::max(longest, share.chunks.size());
  for (std::size_t i = 0; i < longest; ++i) {
    for (Share& share : shares) {
      if (i >= share.chunks.size()) continue;
      TextChunks& part = i + share.held_out < share.chunks.size() ? text.chunks : text.held_out;
      part.push_back(std::move(share.chunks[i]));
    }
  }
}

}  // namespace

TextSource::TextSource(const CalibrationRecipe& recipe)
    : tokens_(
          std::min<std::size_t>(recipe.tokens != 0 ? recipe.tokens : kDefaultTokens, INT32_MAX)),
      adds_own_text_(recipe.adds_own_text) {
  // Any one file may have to make up for all the others.
  const std::size_t most_tokens = tokens_ + std::max(kDefaultTokens, 5 * recipe.chunk_tokens);
  const std::size_t bytes = std::min<std::size_t>(most_tokens * kBytesPerToken, INT32_MAX / 2);
  for (const std::string& name : recipe.data) {
    if (name == kOwnText) {
      names_own_text_ = true;
      continue;
    }
    TextFile file = read_text_file(name, bytes);
    // What is held out of one would be calibrated on in the other.
    const auto twin = std::ranges::find(files_, file.hash, &TextFile::hash);
    if (twin != files_.end()) {
      fail(ErrorCode::InvalidArgument, "{} and {} start with the same text; give it once",
           twin->name, name);
    }
    files_.push_back(std::move(file));
  }
}

std::string TextSource::fingerprint() const {
  std::string print = fmt::format("{} and {} tokens of", tokens_, added_tokens());
  for (const TextFile& file : files_) print += fmt::format(" {:x}", file.hash);
  return names_own_text_ ? fmt::format("{} {}", print, kOwnText) : print;
}

void check_text_files(const CalibrationRecipe& recipe) { const TextSource trial(recipe); }

ChunkedText prepare_text(const TextSource& source, const LlamaVocabulary& vocabulary,
                         std::size_t chunk_tokens, std::size_t held_out_chunks,
                         const TextWriter& write) {
  const FileTokenizer tokenizer(source.files(), vocabulary);
  std::vector<Share> shares = shares_of(source, vocabulary, chunk_tokens, tokenizer);
  const std::size_t wanted = divide_up(source.tokens(), chunk_tokens);
  const std::size_t total = deal_chunks(shares, wanted + held_out_chunks);

  ChunkedText text;
  for (const Share& share : shares) {
    if (share.stream) share.stream->account(text.warnings);
  }
  const std::size_t least_held_out = std::min<std::size_t>(held_out_chunks, 1);
  if (total <= least_held_out) fail_too_short(shares, (1 + least_held_out) * chunk_tokens);
  // A short text gives up an eighth.
  const std::size_t spared = std::clamp(total / 8, least_held_out, held_out_chunks);
  hold_out_chunks(shares, total - std::min(wanted, total - spared));
  if (source.added_tokens() != 0) {
    if (!source.names_own_text()) shares.push_back({std::string(kOwnText)});
    shares.back().chunks.resize(shares.back().chunks.size() + wanted);
  }

  for (Share& share : shares) {
    spread_held_out(share);
    if (share.chunks.size() == share.held_out) {
      const bool is_short = share.chunks.empty() && share.stream && !share.stream->has_chunk();
      text.warnings.push_back(
          fmt::format("nothing of {:.500} is used; {}", share.name,
                      is_short ? fmt::format("it does not fill a chunk of {} tokens", chunk_tokens)
                               : "more --tokens would give every source a chunk"));
    }
    if (!share.stream && !share.chunks.empty()) {
      share.chunks =
          write_own_text(share.chunks.size(), chunk_tokens, vocabulary, write, text.warnings);
    }
  }
  interleave_chunks(shares, text);
  return text;
}

}  // namespace bitlathe
