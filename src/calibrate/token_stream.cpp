#include "calibrate/token_stream.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "core/fail.h"

namespace bitlathe {
namespace {

bool is_conversation(const TextRecord& record) {
  return std::holds_alternative<Conversation>(record.content);
}

/// Puts a leading system turn at the head of the turn that follows it. False if there is none.
bool fold_system_turn(std::vector<Turn>& turns) {
  if (turns.size() < 2 || (turns[0].role != "system" && turns[0].role != "developer") ||
      turns[1].role != "user") {
    return false;
  }
  turns[1].texts = {
      fmt::format("{}\n\n{}", fmt::join(turns[0].texts, "\n"), fmt::join(turns[1].texts, "\n"))};
  turns.erase(turns.begin());
  return true;
}

}  // namespace

FileTokenizer::FileTokenizer(std::span<const TextFile> files, const LlamaVocabulary& vocabulary)
    : vocabulary_(vocabulary) {
  const auto has_conversation = [](const TextFile& file) {
    return std::ranges::any_of(file.records, is_conversation);
  };
  const auto file = std::ranges::find_if(files, has_conversation);
  if (file == files.end()) return;
  std::string obstacle = "the model has no chat template";
  try {
    template_ = vocabulary.chat_template();
  } catch (const Error& error) {
    obstacle = error.what();
  }
  if (template_) return;
  fail(ErrorCode::Unsupported,
       "{}, line {} is a conversation, and {}; give plain text, or records such as {{\"text\": "
       "...}} that spell the turns out as the model expects them",
       file->name, std::ranges::find_if(file->records, is_conversation)->line, obstacle);
}

std::string FileTokenizer::render(Conversation conversation, RecordTokens& result) const {
  if (!template_->takes_system_turns() && fold_system_turn(conversation.turns)) {
    result.changes.emplace_back(
        "the chat template takes no system turn, so that was joined to the user's");
  }
  const auto calls_tools = [](const Turn& turn) { return !turn.tool_calls.empty(); };
  if (!template_->takes_tool_calls() && std::ranges::any_of(conversation.turns, calls_tools))
    result.changes.emplace_back("the chat template leaves tool calls out");
  try {
    std::string text = template_->render(conversation, ChatTemplate::Ending::AfterLastTurn);
    if (text.empty()) result.refusal = "it gives no text";
    return text;
  } catch (const Error& error) {
    result.refusal = error.what();
    return "";
  }
}

RecordTokens FileTokenizer::tokenize(const TextRecord& record, const TextFile& file) const {
  RecordTokens result;
  if (record.other_parts != 0) result.changes.emplace_back("parts that are not text were left out");
  const auto* text = std::get_if<std::string>(&record.content);
  std::vector<Token>& tokens = result.tokens;
  tokens = text != nullptr
               ? vocabulary_.tokenize(*text)
               : vocabulary_.tokenize(render(std::get<Conversation>(record.content), result));
  if (tokens.empty()) return result;
  const std::optional<Token> leading = vocabulary_.leading_token();
  const std::optional<Token> end = vocabulary_.end_token();
  if (leading && tokens.front() != leading) tokens.insert(tokens.begin(), *leading);
  // Without a leading token, this is all that parts one text from the next.
  if (!leading && end && text != nullptr && !file.is_plain && tokens.back() != end)
    tokens.push_back(*end);
  return result;
}

TokenStream::TokenStream(const std::vector<const TextFile*>& files, const FileTokenizer& tokenizer,
                         std::optional<Token> leading_token, std::size_t chunk_tokens)
    : tokenizer_(&tokenizer),
      leading_token_(leading_token),
      body_tokens_(chunk_tokens - (leading_token ? 1 : 0)),
      is_plain_(files.size() == 1 && files.front()->is_plain) {
  for (const TextFile* file : files) {
    for (const TextRecord& record : file->records) records_.emplace_back(file, &record);
  }
}

bool TokenStream::reaches(std::size_t count) {
  while (tokens_.size() < count && records_read_ < records_.size()) {
    const auto [file, record] = records_[records_read_++];
    const RecordTokens result = tokenizer_->tokenize(*record, *file);
    tokens_.insert(tokens_.end(), result.tokens.begin(), result.tokens.end());
    const auto note = [&](Tally& tally) {
      if (tally.count++ == 0) tally.place = fmt::format("{}, line {}", file->name, record->line);
    };
    if (result.refusal) {
      if (refused_.count == 0) first_refusal_ = *result.refusal;
      note(refused_);
    } else {
      for (const std::string& change : result.changes) note(changes_[change]);
    }
  }
  return tokens_.size() >= count;
}

std::size_t TokenStream::body_start() {
  if (!leading_token_) return tokens_cut_;
  // llama-perplexity and llama-imatrix write the leading token over a chunk's first.
  std::size_t start = tokens_cut_ + (is_plain_ ? 1 : 0);
  while (reaches(start + 1) && tokens_[start] == leading_token_) ++start;
  return start;
}

bool TokenStream::has_chunk() { return reaches(body_start() + body_tokens_); }

std::optional<std::vector<Token>> TokenStream::next_chunk() {
  if (!has_chunk()) return std::nullopt;
  const std::size_t start = body_start();
  const std::span<const Token> body = std::span(tokens_).subspan(start, body_tokens_);
  tokens_cut_ = start + body_tokens_;
  std::vector<Token> chunk;
  if (leading_token_) chunk.push_back(*leading_token_);
  chunk.insert(chunk.end(), body.begin(), body.end());
  return chunk;
}

void TokenStream::account(std::vector<std::string>& warnings) const {
  if (2 * refused_.count > records_read_) {
    fail(ErrorCode::BadFile,
         "{}: the model's chat template refuses this conversation ({}), and {} of the first {} "
         "records in all; change them to suit it, or give plain text",
         refused_.place, first_refusal_, refused_.count, records_read_);
  }
  if (refused_.count != 0) {
    warnings.push_back(fmt::format(
        "{}: the model's chat template refuses this conversation ({}); {} of {} records are left "
        "out for such reasons",
        refused_.place, first_refusal_, refused_.count, records_read_));
  }
  for (const auto& [change, tally] : changes_) {
    warnings.push_back(fmt::format("{}: {}, in {} of {} records", tally.place, change, tally.count,
                                   records_read_));
  }
}

}  // namespace bitlathe
