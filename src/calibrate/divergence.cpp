#include "calibrate/divergence.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "codecs/codec.h"
#include "core/fail.h"
#include "core/memory.h"
#include "core/parallel.h"
#include "files/stored/decoded.h"
#include "files/stored/stored_params.h"
#include "models/smoothing.h"
#include "report/fields.h"

namespace bitlathe {
namespace {

// Smoothing is suggested where activations cause this share of a divergence of at least this much.
constexpr double kShareWorthSmoothing = 0.15;
constexpr double kLeastWorthSmoothing = 1e-4;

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

double mean_score(std::span<const TokenScore> scores, const auto& value) {
  double sum = 0;
  for (const TokenScore& score : scores) sum += std::invoke(value, score);
  return sum / static_cast<double>(scores.size());
}

Record summarize(std::vector<TokenScore> scores) {
  const auto count = static_cast<double>(scores.size());
  const auto mean = [&](auto value) { return mean_score(scores, value); };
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

/// A model that has run the text as far as its output layer.
struct Predictor {
  Predictor(const RunnableModel& model, const TextChunks& text, const Resources& resources,
            Kernels chosen, std::string_view stage, StageHooks own_hooks = {})
      : kernels(chosen),
        hooks(std::move(own_hooks)),
        graph(model.trace(text, scored_outputs(text.front().size()))),
        runner(model, *graph, text.size(), resources, &hooks) {
    while (!runner.at_last_stage()) {
      report_progress(model.context(), {stage, runner.stage(), graph->stages().size()});
      runner.advance(model.load(*graph, runner.stage()), kernels);
    }
    release_freed_memory();
  }

  State logits(std::size_t chunk, const StageWeights& weights, LlamaWorker& worker) const {
    const StageJob job = {*graph, runner.stage(), weights, kernels, {}, true, &hooks};
    return worker.run(job, chunk, runner.state(chunk)).state;
  }

  Kernels kernels;
  StageHooks hooks;
  std::unique_ptr<LlamaGraph> graph;
  LayerRunner runner;
};

/// What the runtime of a quantized checkpoint does to activations.
StageHooks input_rounding_of(const GgufModel& model) {
  StageHooks hooks;
  for (const StoredTensor& tensor : model.tensors) {
    if (tensor.packed && tensor.packed->inputs)
      hooks.input_rounders[tensor.name] = std::bind_front(round_in_place, *tensor.packed->inputs);
  }
  return hooks;
}

std::vector<TokenScore> score_tokens(const Predictor& first, const RunnableModel& quantized,
                                     const TextChunks& text, StageHooks hooks = {}) {
  const RunnableModel& original = first.runner.model();
  const Resources& resources = first.runner.resources();
  const Predictor second(quantized, text, resources, first.kernels, "running the quantized model",
                         std::move(hooks));
  const StageWeights first_head = original.load(*first.graph, first.runner.stage());
  const StageWeights second_head = quantized.load(*second.graph, second.runner.stage());

  const std::size_t vocabulary = original.llama().vocabulary().size();
  const std::size_t outputs = first.graph->stages().back().state_bytes / sizeof(float) / vocabulary;
  // The last token has no next one.
  const std::size_t scored = outputs - 1;
  std::vector<TokenScore> scores(text.size() * scored);
  const auto workers = original.make_workers(std::min(resources.runners, text.size()));
  const auto score = [&](std::size_t chunk, std::size_t worker) {
    const State before = first.logits(chunk, first_head, *workers[worker]);
    const State after = second.logits(chunk, second_head, *workers[worker]);
    const std::span<const Token> following = std::span(text[chunk]).last(scored);
    parallel_for(original.context(), scored, 16, [&](std::size_t begin, std::size_t end) {
      for (std::size_t i = begin; i < end; ++i) {
        const Softmax p(as_floats(before).subspan(i * vocabulary, vocabulary));
        const Softmax q(as_floats(after).subspan(i * vocabulary, vocabulary));
        const auto next = static_cast<std::size_t>(following[i]);
        scores[chunk * scored + i] = {divergence(p, q), -p.log_chance(next), -q.log_chance(next),
                                      p.top() == q.top()};
      }
    });
  };
  for_each_on_workers(original.context(), "comparing", text.size(), workers.size(), score);
  return scores;
}

/// The quantized model's values in the original's types. Empty unless all of those are floats.
std::vector<StoredTensor> widened_weights(const GgufModel& original, const GgufModel& quantized) {
  std::map<std::string_view, const StoredTensor*> by_name;
  for (const StoredTensor& tensor : quantized.tensors) by_name[tensor.name] = &tensor;
  std::vector<StoredTensor> widened;
  for (const StoredTensor& tensor : original.tensors) {
    const auto found = by_name.find(tensor.name);
    if (found == by_name.end() || found->second->meta.shape() != tensor.meta.shape() ||
        codec_of(tensor.meta.dtype()).kind != CodecKind::Float)
      return {};
    widened.push_back(recoded(*found->second, tensor.meta.dtype()));
  }
  return widened;
}

/// How much of the divergence `total` comes from the weights, and how much from activations.
Record split_divergence(double total, const RunnableModel& original, const GgufModel& quantized,
                        const TextChunks& text, const Resources& resources) {
  const std::vector<StoredTensor> widened = widened_weights(original.stored(), quantized);
  if (widened.empty()) return {};
  const Predictor first(original, text, resources, Kernels::Fast, "running the original");
  const double weights = std::min(
      total,
      mean_score(score_tokens(first, original.with(widened), text), &TokenScore::divergence));
  const bool would_pay = total - weights > kShareWorthSmoothing * total &&
                         total > kLeastWorthSmoothing && can_smooth(original.stored()) &&
                         !is_marked_smoothed(quantized.metadata);
  return {{"kl_from_weights", "KL divergence from weights", weights},
          {"kl_from_activations", "  from rounded activations", total - weights},
          {"suggests_smooth", would_pay ? "  --smooth would lower that" : "", would_pay}};
}

}  // namespace

bool is_packed_checkpoint(const GgufModel& model) {
  return std::ranges::any_of(model.tensors,
                             [](const StoredTensor& tensor) { return tensor.packed != nullptr; });
}

double kl_divergence(std::span<const float> original, std::span<const float> other) {
  return divergence(Softmax(original), Softmax(other));
}

std::vector<Record> compare_predictions(const RunnableModel& original,
                                        std::span<const GgufModel> others, const TextChunks& text,
                                        const Resources& resources, bool splits) {
  // No kernel of llama.cpp's runs a checkpoint for its users.
  const Kernels kernels =
      std::ranges::all_of(others, is_packed_checkpoint) ? Kernels::Fast : Kernels::Stock;
  const Predictor first(original, text, resources, kernels, "running the original");
  std::vector<Record> records;
  for (const GgufModel& other : others) {
    const std::vector<TokenScore> scores =
        score_tokens(first, RunnableModel(other, original.device(), original.context()), text,
                     input_rounding_of(other));
    records.push_back(summarize(scores));
    if (!splits) continue;
    append(records.back(), split_divergence(mean_score(scores, &TokenScore::divergence), original,
                                            other, text, resources));
  }
  return records;
}

}  // namespace bitlathe
