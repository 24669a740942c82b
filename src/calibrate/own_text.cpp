// A chat model that is given the opening of a user's turn writes a user's request (Xu et al.,
// "Magpie"). So a conversation needs only the template's own tokens put in between the turns.
#include "calibrate/own_text.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "core/fail.h"
#include "core/sizes.h"

namespace bitlathe {
namespace {

// Each step of sampling reads every weight, so many short texts cost much less than a few long
// ones. A conversation needs room for its template, a request and an answer.
constexpr std::size_t kProseTokens = 128;
constexpr std::size_t kConversationTokens = 256;

/// What a template puts around the turns.
struct TurnMarks {
  std::vector<Token> opening;
  std::vector<Token> to_assistant;
  std::vector<Token> to_user;
};

/// The part of `text` after `from` and before `to`. Either may be empty, for that end of the text.
std::string_view text_between(std::string_view text, std::string_view from, std::string_view to) {
  const std::size_t start = text.find(from);
  const std::size_t end = to.empty() ? text.size() : text.find(to, start);
  if (start == std::string_view::npos || end == std::string_view::npos)
    fail(ErrorCode::Unsupported, "it does not show what is said");
  return text.substr(start + from.size(), end - start - from.size());
}

/// Found by rendering turns of words that no template has.
TurnMarks marks_after(Conversation conversation, const ChatTemplate& chat,
                      const LlamaVocabulary& vocabulary) {
  const std::string request = "Qzxrequest";
  const std::string answer = "Qzxanswer";
  const std::string reply = "Qzxreply";
  const auto prompt = [&] {
    return chat.render(conversation, ChatTemplate::Ending::WithGenerationPrompt);
  };
  conversation.turns.push_back({"user", {request}});
  const std::string first = prompt();
  conversation.turns.insert(conversation.turns.end(), {{"assistant", {answer}}, {"user", {reply}}});
  TurnMarks marks = {vocabulary.tokenize(text_between(first, "", request)),
                     vocabulary.tokenize(text_between(first, request, "")),
                     vocabulary.tokenize(text_between(prompt(), answer, reply))};
  const std::optional<Token> leading = vocabulary.leading_token();
  if (leading && (marks.opening.empty() || marks.opening.front() != leading))
    marks.opening.insert(marks.opening.begin(), *leading);
  if (marks.opening.empty() || marks.to_assistant.empty() || marks.to_user.empty())
    fail(ErrorCode::Unsupported, "it does not mark whose turn it is");
  return marks;
}

std::optional<TurnMarks> find_turn_marks(const LlamaVocabulary& vocabulary, std::size_t length,
                                         std::vector<std::string>& warnings) {
  try {
    const std::unique_ptr<ChatTemplate> chat = vocabulary.chat_template();
    if (!chat) return std::nullopt;
    TurnMarks marks = marks_after({}, *chat, vocabulary);
    // Some templates have a long system prompt of their own, unless they are given one.
    if (marks.opening.size() > length / 4 && chat->takes_system_turns()) {
      const Turn system = {"system", {"You are a helpful assistant."}};
      TurnMarks brief = marks_after({{system}}, *chat, vocabulary);
      if (brief.opening.size() < marks.opening.size()) marks = std::move(brief);
    }
    if (const std::size_t fixed = marks.opening.size() + marks.to_assistant.size();
        fixed > length / 2) {
      fail(ErrorCode::Unsupported, "it takes {} of a conversation's {} tokens", fixed, length);
    }
    return marks;
  } catch (const Error& error) {
    warnings.push_back(fmt::format(
        "the model's own text has no conversations, because its chat template is of no use: {}",
        error.what()));
    return std::nullopt;
  }
}

/// Chooses the tokens of one sequence.
class Author {
 public:
  /// Prose. Half start as the model's own texts do, and half on any subject.
  Author(std::size_t seed, const LlamaVocabulary& vocabulary) : random_(seed) {
    const bool is_usual = seed % 2 == 0;
    const std::optional<Token> start =
        is_usual ? vocabulary.start_token() : vocabulary.leading_token();
    if (start) dictated_.push_back(*start);
    if (!start || !is_usual) dictated_.push_back(static_cast<Token>(random_() % vocabulary.size()));
  }

  /// A conversation, whose requests are cut off after `longest_request` tokens.
  Author(std::size_t seed, const TurnMarks& marks, std::size_t longest_request)
      : random_(seed),
        dictated_(marks.opening),
        marks_(&marks),
        longest_request_(longest_request) {}

  Token next(std::span<const float> logits, const LlamaVocabulary& vocabulary) {
    if (dictated_done_ < dictated_.size()) return dictated_[dictated_done_++];
    const Token token = draw(logits);
    if (marks_ == nullptr) return token;
    const bool is_too_long = is_users_turn_ && ++request_tokens_ > longest_request_;
    if (!is_too_long && !vocabulary.ends_turn(token)) return token;
    dictated_ = is_users_turn_ ? marks_->to_assistant : marks_->to_user;
    dictated_done_ = 1;
    is_users_turn_ = !is_users_turn_;
    request_tokens_ = 0;
    return dictated_.front();
  }

 private:
  /// From the softmax of `logits`.
  Token draw(std::span<const float> logits) {
    const float highest = std::ranges::max(logits);
    std::vector<float> chances(logits.size());
    std::ranges::transform(logits, chances.begin(),
                           [&](float logit) { return std::exp(logit - highest); });
    double left = static_cast<double>(random_() >> 11) * 0x1p-53 *
                  std::accumulate(chances.begin(), chances.end(), 0.0);
    std::size_t token = 0;
    while (token + 1 < chances.size() && (left -= chances[token]) >= 0) ++token;
    return static_cast<Token>(token);
  }

  std::mt19937_64 random_;
  /// Tokens that are put in whatever the model would say.
  std::vector<Token> dictated_;
  std::size_t dictated_done_ = 0;
  const TurnMarks* marks_ = nullptr;
  std::size_t longest_request_ = 0;
  std::size_t request_tokens_ = 0;
  bool is_users_turn_ = true;
};

}  // namespace

TextChunks write_own_text(std::size_t count, std::size_t chunk_tokens,
                          const LlamaVocabulary& vocabulary, const TextWriter& write,
                          std::vector<std::string>& warnings) {
  const std::optional<TurnMarks> marks =
      find_turn_marks(vocabulary, std::min(kConversationTokens, chunk_tokens), warnings);
  // A chunk holds whole sequences, but for a few tokens at its end.
  const std::size_t per_chunk = divide_up(chunk_tokens, marks ? kConversationTokens : kProseTokens);
  const std::size_t length = divide_up(chunk_tokens, per_chunk);

  std::vector<Author> authors;
  authors.reserve(count * per_chunk);
  for (std::size_t i = 0; i < count * per_chunk; ++i) {
    if (marks && i % 2 == 0) {
      // Seeds that prose does not have.
      authors.emplace_back(~i, *marks, length / 4);
    } else {
      authors.emplace_back(marks ? i / 2 : i, vocabulary);
    }
  }
  TextChunks chunks(count, std::vector<Token>(per_chunk * length));
  write(authors.size(), length,
        [&](std::size_t sequence, std::size_t position, std::span<const float> logits) {
          return chunks[sequence / per_chunk][sequence % per_chunk * length + position] =
                     authors[sequence].next(logits, vocabulary);
        });
  for (std::vector<Token>& chunk : chunks) chunk.resize(chunk_tokens);
  return chunks;
}

}  // namespace bitlathe
