#include "calibrate/probe.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "calibrate/budget.h"
#include "calibrate/divergence.h"
#include "codecs/codec.h"
#include "core/parallel.h"
#include "files/stored/decoded.h"

namespace bitlathe {
namespace {

double mean_divergence(std::span<const float> original, std::span<const float> other,
                       std::size_t vocabulary) {
  double sum = 0;
  for (std::size_t at = 0; at < original.size(); at += vocabulary)
    sum += kl_divergence(original.subspan(at, vocabulary), other.subspan(at, vocabulary));
  const double mean = sum * static_cast<double>(vocabulary) / static_cast<double>(original.size());
  return std::isfinite(mean) ? mean : HUGE_VAL;
}

/// A few channels and tokens are huge, and the norms that follow scale them down again.
double relative_error(std::span<const float> original, std::span<const float> other,
                      std::size_t columns) {
  std::vector<double> channels(columns, 1e-30);
  for (std::size_t at = 0; at < original.size(); at += columns) {
    double energy = 1e-30;
    for (const float value : original.subspan(at, columns)) energy += double{value} * value;
    for (std::size_t i = 0; i < columns; ++i) channels[i] += std::pow(original[at + i], 2) / energy;
  }
  double sum = 0;
  for (std::size_t at = 0; at < original.size(); at += columns) {
    double error = 0;
    double energy = 1e-30;
    for (std::size_t i = 0; i < columns; ++i) {
      error += std::pow(other[at + i] - original[at + i], 2) / channels[i];
      energy += std::pow(original[at + i], 2) / channels[i];
    }
    sum += error / energy;
  }
  return sum;
}

}  // namespace

Probes::Probes(const RunnableModel& model, std::span<const Token> text) : model_(model) {
  text = text.first(std::min(text.size(), kMostTokens));
  graph_ = model.trace(TextChunks{{text.begin(), text.end()}}, text.size());
}

Probes::Needs Probes::needs(std::size_t stage) const {
  const Stage& described = graph_->stages()[stage];
  std::size_t largest = 0;
  for (const std::string& name : described.weights)
    largest = std::max(largest, model_.tensor(name).meta.byte_size());
  return {LayerRunner::bytes_for(*graph_, kMostStreams + described.weights.size()) +
              described.state_bytes,
          described.work_bytes + largest};
}

void Probes::advance(const StageWeights& weights, std::span<const Change> changes,
                     std::size_t most_workers) {
  const bool is_last = stage_ + 1 == graph_->stages().size();
  const auto run = [&](LlamaWorker& worker, const StageWeights& with, const State& state) {
    return worker.run({*graph_, stage_, with, Kernels::Fast}, 0, state).state;
  };
  State next = run(*model_.make_workers(1).front(), weights, original_);

  const std::size_t old = streams_.size();
  for (const Change& change : changes) streams_.push_back({{}, {{change.id, 1.0}}});
  std::vector<double> found(streams_.size());
  const auto workers = model_.make_workers(std::min(most_workers, streams_.size()));
  const auto advance_stream = [&](std::size_t i, std::size_t worker) {
    State& state = streams_[i].state;
    state = i < old ? run(*workers[worker], weights, state)
                    : run(*workers[worker],
                          model_.replace(*graph_, weights, changes[i - old].tensor), original_);
    if (!is_last) return;
    found[i] = mean_divergence(as_floats(next), as_floats(std::exchange(state, {})),
                               model_.llama().vocabulary().size());
  };
  for_each_on_workers(model_.context(), {}, streams_.size(), workers.size(), advance_stream);

  original_ = std::move(next);
  if (is_last) {
    for (std::size_t i = 0; i < streams_.size(); ++i) {
      for (const auto& [id, share] : streams_[i].shares) divergences_[id] += share * found[i];
    }
  } else {
    merge_streams(changes.size());
  }
  ++stage_;
}

double Probes::error_of(const Stream& stream) const {
  double error = 1e-30;
  for (const Stage::Floats& part : graph_->stages()[stage_].floats) {
    const std::size_t count = part.rows * part.columns;
    // A mask holds infinities, and no error.
    const auto before = as_floats(original_).subspan(part.first, count);
    const auto after = as_floats(stream.state).subspan(part.first, count);
    if (!std::ranges::equal(before, after)) error += relative_error(before, after, part.columns);
  }
  return error;
}

void Probes::merge_streams(std::size_t fresh) {
  // A stream that has overflowed is not to spoil another.
  std::erase_if(streams_, [&](const Stream& stream) {
    const bool is_lost = !std::isfinite(error_of(stream));
    for (const auto& [id, share] : stream.shares) divergences_[id] += is_lost ? HUGE_VAL : 0;
    return is_lost;
  });
  while (streams_.size() > std::max(kMostStreams, fresh + kMostStreams / 2)) {
    const auto members = [&](std::size_t i) {
      return streams_[i].shares.size() + streams_[i + 1].shares.size();
    };
    std::size_t best = 0;
    for (std::size_t i = 1; i + 1 + fresh < streams_.size(); ++i) {
      if (members(i) < members(best)) best = i;
    }
    Stream& kept = streams_[best];
    const Stream& other = streams_[best + 1];
    const double own_error = error_of(kept);
    const double other_error = error_of(other);
    for (auto& [id, share] : kept.shares) share *= own_error / (own_error + other_error);
    for (const auto& [id, share] : other.shares)
      kept.shares[id] += share * other_error / (own_error + other_error);

    auto* sums = reinterpret_cast<float*>(kept.state.data());
    const std::span<const float> before = as_floats(original_);
    const std::span<const float> added = as_floats(other.state);
    for (const Stage::Floats& part : graph_->stages()[stage_].floats) {
      for (std::size_t i = part.first; i < part.first + part.rows * part.columns; ++i) {
        if (added[i] != before[i]) sums[i] += added[i] - before[i];
      }
    }
    streams_.erase(streams_.begin() + static_cast<std::ptrdiff_t>(best) + 1);
  }
}

void measure_divergences(const RunnableModel& original, const TextChunks& text,
                         std::span<Outcome> outcomes, std::size_t memory_limit) {
  // A smoothed tensor fits only among other smoothed ones.
  std::vector<StoredTensor> sources(outcomes.size());
  std::ranges::transform(outcomes, sources.begin(), &Outcome::original);
  const RunnableModel model = original.with(sources);
  std::map<std::string_view, std::size_t> lossy;
  for (std::size_t i = 0; i < outcomes.size(); ++i) {
    if (!outcomes[i].is_lossy()) continue;
    // Encoding a quantized original again would add a loss of its own.
    if (codec_of(outcomes[i].original.meta.dtype()).kind != CodecKind::Float) return;
    lossy[outcomes[i].original.name] = i;
  }
  Probes probes(model, text[text.size() / 2]);
  const std::vector<Stage>& stages = probes.graph().stages();
  Budget budget(model);
  budget.add_probes(probes);
  const std::size_t workers = budget.share_out(memory_limit, {}).runners;
  for (std::size_t stage = 0; stage < stages.size(); ++stage) {
    report_progress(model.context(), {"locating the loss", stage, stages.size()});
    std::set<std::string> names(stages[stage].weights.begin(), stages[stage].weights.end());
    names.insert(stages[stage].tables.begin(), stages[stage].tables.end());
    std::vector<Probes::Change> changes;
    for (const std::string& name : names) {
      const auto found = lossy.find(name);
      if (found == lossy.end()) continue;
      if (const auto& written = outcomes[found->second].written)
        changes.push_back({found->second, recoded(*written, model.tensor(name).meta.dtype())});
    }
    probes.advance(model.load(probes.graph(), stage), changes, workers);
  }
  // As when the outcomes have a checkpoint's names. Their weights' errors then stand in.
  if (probes.divergences().empty()) return;
  // A tensor that makes the model overflow counts as if the predictions were a blind guess.
  const double ruin = std::log(static_cast<double>(model.llama().vocabulary().size()));
  for (const auto& [name, i] : lossy) {
    const auto found = probes.divergences().find(i);
    const double divergence = found != probes.divergences().end() ? found->second : 0;
    outcomes[i].divergence = std::isfinite(divergence) ? divergence : ruin;
  }
}

}  // namespace bitlathe
