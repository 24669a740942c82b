#include "calibrate/divergence.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/fail.h"
#include "core/parallel.h"
#include "report/fields.h"

namespace bitlathe {
namespace {

double log_sum_exp(std::span<const float> logits) {
  const float highest = std::ranges::max(logits);
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - highest);
  return highest + std::log(sum);
}

struct Softmax {
  explicit Softmax(std::span<const float> values) : logits(values), log_sum(log_sum_exp(values)) {}

  [[nodiscard]] double log_chance(std::size_t token) const { return logits[token] - log_sum; }
  [[nodiscard]] std::ptrdiff_t top() const {
    return std::ranges::max_element(logits) - logits.begin();
  }

  std::span<const float> logits;
  double log_sum;
};

double divergence(const Softmax& original, const Softmax& other) {
  double sum = 0;
  for (std::size_t token = 0; token < original.logits.size(); ++token) {
    const double log_chance = original.log_chance(token);
    // Rarer tokens add nothing, and their logits may be -infinity.
    if (log_chance < -25) continue;
    sum += std::exp(static_cast<float>(log_chance)) * (log_chance - other.log_chance(token));
  }
  return sum < 0 ? 0 : sum;
}

struct TokenScore {
  double divergence;
  double original_surprise;
  double surprise;
  bool same_top;
};

Record summarize(std::vector<TokenScore> scores) {
  const auto count = static_cast<double>(scores.size());
  const auto mean = [&](auto value) {
    double sum = 0;
    for (const TokenScore& score : scores) sum += std::invoke(value, score);
    return sum / count;
  };
  const double average = mean(&TokenScore::divergence);
  if (!std::isfinite(average)) {
    fail(ErrorCode::NonFinite,
         "a model's predictions hold NaN or infinity; its weights are damaged, or its activations "
         "overflow");
  }
  const double variance =
      mean([&](const TokenScore& score) { return std::pow(score.divergence - average, 2); });
  std::ranges::sort(scores, {}, &TokenScore::divergence);
  const auto quantile = [&](double share) {
    const double place = share * (count - 1);
    const auto below = static_cast<std::size_t>(place);
    return std::lerp(scores[below].divergence,
                     scores[std::min(below + 1, scores.size() - 1)].divergence,
                     place - std::floor(place));
  };
  return {
      count_field("scored_tokens", "tokens scored", scores.size()),
      {"kl_divergence", "KL divergence", average},
      {"kl_standard_error", "  standard error", std::sqrt(variance / (count - 1))},
      {"kl_median", "  median", quantile(0.5)},
      {"kl_p99", "  99th percentile", quantile(0.99)},
      {"kl_max", "  largest", quantile(1)},
      {"original_perplexity", "perplexity before", std::exp(mean(&TokenScore::original_surprise))},
      {"perplexity", "perplexity after", std::exp(mean(&TokenScore::surprise))},
      {"top_token_agreement", "same top token", mean(&TokenScore::same_top), Unit::Share}};
}

}  // namespace

double kl_divergence(std::span<const float> original, std::span<const float> other) {
  return divergence(Softmax(original), Softmax(other));
}

Record compare_predictions(const ModelPool& original, const ModelPool& quantized,
                           const TextChunks& text, const Context& context) {
  const std::size_t vocabulary = original[0].vocabulary_size();
  const std::size_t first = text.front().size() / 2;
  const std::size_t scored = text.front().size() - 1 - first;
  std::vector<TokenScore> scores(text.size() * scored);
  for_each_on_workers(
      context, "comparing", text.size(), original.size(), [&](std::size_t chunk, std::size_t copy) {
        const std::span<const float> before = original[copy].logits(text[chunk], first);
        const std::span<const float> after = quantized[copy].logits(text[chunk], first);
        for (std::size_t i = 0; i < scored; ++i) {
          const Softmax p(before.subspan(i * vocabulary, vocabulary));
          const Softmax q(after.subspan(i * vocabulary, vocabulary));
          const auto next = static_cast<std::size_t>(text[chunk][first + i + 1]);
          scores[chunk * scored + i] = {divergence(p, q), -p.log_chance(next), -q.log_chance(next),
                                        p.top() == q.top()};
        }
      });
  return summarize(std::move(scores));
}

}  // namespace bitlathe
