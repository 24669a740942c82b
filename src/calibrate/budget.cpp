#include "calibrate/budget.h"

#include <algorithm>
#include <chrono>

#include "calibrate/tensor_rounder.h"
#include "calibrate/text_writer.h"
#include "core/fail.h"
#include "core/memory.h"
#include "core/sizes.h"
#include "rounding/blas.h"

namespace bitlathe {
namespace {

// Measured: the program and its libraries, each token of a vocabulary that llama.cpp has loaded,
// each tensor with its part of the graphs, and the buffers that BLAS keeps for each thread.
constexpr std::size_t kProgramBytes = 45'000'000;
constexpr std::size_t kVocabularyEntryBytes = 400;
constexpr std::size_t kBytesPerTensor = 16'000;
constexpr std::size_t kBlasBytes = 6'000'000;
// Rows of a weight that a thread has widened to floats.
constexpr std::size_t kWidenedRows = 1024;
// Weights that one thread rounds in a second, and the share of BLAS's best rate that a run gets.
constexpr double kRoundingRate = 20e6;
constexpr double kEfficiency = 0.75;

/// Measured peaks pass the estimate by up to 7%, which the allocator and small buffers take.
std::size_t with_margin(std::size_t bytes) { return bytes + bytes / 10; }

std::size_t logit_bytes(const LlamaGraph& graph) { return graph.stages().back().state_bytes; }

}  // namespace

Budget::Budget(const RunnableModel& model)
    : model_(model),
      base_(kProgramBytes + kVocabularyEntryBytes * model.llama().vocabulary().size() +
            kBytesPerTensor * model.stored().tensors.size() +
            kBlasBytes * static_cast<std::size_t>(model.context().threads())) {}

void Budget::add_pass(const LlamaGraph& graph, std::size_t runs, const Watched& watched,
                      Hessian::Form form, const Probes* probes) {
  moments_.push_back({logit_bytes(graph)});
  const int threads = model_.context().threads();
  const std::size_t states = LayerRunner::bytes_for(graph, runs);
  for (std::size_t i = 0; i < watched.size(); ++i) {
    const Stage& stage = graph.stages()[i];
    // The output layer's own product is never computed.
    const bool is_last = i + 1 == watched.size();
    Moment running = {.fixed = 0,
                      .per_runner = is_last ? 4 * states / runs : stage.work_bytes,
                      .states = states,
                      .most_workers = runs};
    std::size_t widest = 0;
    std::size_t admitted = 0;
    for (const std::size_t index : watched[i]) {
      const InputSite& site = stage.sites[index];
      const SiteInputs::Needs needs = SiteInputs::needs(site, runs, form);
      const std::size_t seen = site.rows * site.columns * sizeof(float);
      running.fixed += needs.sums;
      running.rows += needs.rows;
      running.per_runner += seen + seen / 2;
      admitted += site.matrices == 1 ? seen : 0;
      widest = std::max(widest, site.columns);
    }
    running.per_runner += kWidenedRows * widest * sizeof(float);

    // Probes need the weights again after the rounding, and keep all of its results till then.
    const std::size_t weights = model_.weight_bytes(stage);
    const std::size_t held = probes != nullptr ? weights + probes->needs(i).fixed : 0;
    std::size_t results = 0;
    for (const std::size_t index : watched[i]) {
      if (form == Hessian::Form::Diagonal) break;
      const InputSite& site = stage.sites[index];
      if (probes == nullptr) results = 0;
      for (const std::string& weight : site.weights)
        results += model_.tensor(weight).meta.numel() * 3 / 4;
      moments_.push_back({.fixed = running.fixed + held + results,
                          .per_rounder = rounding_bytes(site, threads),
                          .states = states,
                          .rows = running.rows,
                          .most_workers = site.matrices});
    }
    if (probes != nullptr) moments_.push_back({held + results, probes->needs(i).each, 0, states});
    running.fixed += admitted + std::max(held, weights);
    moments_.push_back(running);
  }
}

void Budget::add_probes(const Probes& probes) {
  const std::vector<Stage>& stages = probes.graph().stages();
  for (std::size_t i = 0; i < stages.size(); ++i)
    moments_.push_back(
        {model_.weight_bytes(stages[i]) + probes.needs(i).fixed, probes.needs(i).each});
}

void Budget::add_comparison(const LlamaGraph& graph, std::size_t runs, bool splits) {
  const std::size_t states = (splits ? 3 : 2) * LayerRunner::bytes_for(graph, runs);
  const std::size_t other_model = kVocabularyEntryBytes * model_.llama().vocabulary().size();
  for (const Stage& stage : graph.stages()) {
    // The two output layers are run side by side.
    const bool is_last = &stage == &graph.stages().back();
    const std::size_t weights = model_.weight_bytes(stage);
    moments_.push_back({.fixed = other_model + weights + (is_last ? weights / (splits ? 1 : 2) : 0),
                        .per_runner = stage.work_bytes + (is_last ? stage.state_bytes : 0),
                        .states = states,
                        .most_workers = runs});
  }
}

void Budget::add_writing() { moments_.push_back({least_writing_bytes(model_)}); }

std::size_t Budget::peak(const Resources& resources) const {
  std::size_t most = 0;
  for (const Moment& moment : moments_) {
    most = std::max(
        most, moment.fixed + moment.per_runner * std::min(resources.runners, moment.most_workers) +
                  moment.per_rounder * std::min(resources.rounders, moment.most_workers) +
                  (resources.state_folder.empty() ? moment.states : 0) +
                  (resources.row_folder.empty() ? moment.rows : 0));
  }
  return base_ + most;
}

std::size_t Budget::disk(const Resources& resources) const {
  std::size_t most = 0;
  for (const Moment& moment : moments_) {
    most = std::max(most, (resources.state_folder.empty() ? 0 : moment.states) +
                              (resources.row_folder.empty() ? 0 : moment.rows));
  }
  return most;
}

Resources Budget::share_out(std::size_t limit, const std::filesystem::path& folder) const {
  Resources resources = {1, 1, folder, folder};
  if (const std::size_t least = with_margin(peak(resources)); least > limit) {
    fail(ErrorCode::LimitExceeded,
         "running this model needs more than {} of memory; give --max-memory {} or more",
         megabytes(limit), megabytes(round_up(least, 1'000'000)));
  }
  const auto attempt = [&](const auto& change) {
    Resources more = resources;
    change(more);
    if (with_margin(peak(more)) <= limit) resources = more;
  };
  for (int thread = 1; thread < model_.context().threads(); ++thread) {
    if (model_.llama().is_on_cpu()) attempt([](Resources& more) { ++more.runners; });
    attempt([](Resources& more) { ++more.rounders; });
  }
  attempt([](Resources& more) { more.state_folder.clear(); });
  attempt([](Resources& more) { more.row_folder.clear(); });
  return resources;
}

double run_operations(const RunnableModel& model, const LlamaGraph& graph) {
  double operations = 0;
  for (const Stage& stage : graph.stages()) {
    for (const InputSite& site : stage.sites) {
      for (const std::string& weight : site.weights) {
        const std::size_t each = model.tensor(weight).meta.numel() / site.matrices;
        operations += 2 * static_cast<double>(each * site.meetings);
      }
    }
  }
  return operations;
}

double estimate_seconds(double operations, double rounded_weights, const Context& context) {
  constexpr std::size_t kSide = 256;
  const std::vector<float> factor(kSide * kSide, 1);
  std::vector<float> product(factor.size());
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int trial = 0; trial < 8; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    blas::multiply_rows(kSide, kSide, kSide, {factor.data(), kSide}, {factor.data(), kSide},
                        {product.data(), kSide});
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  const double rate = kEfficiency * 2 * kSide * kSide * kSide / best.count();
  return (operations / rate + rounded_weights / kRoundingRate) / context.threads();
}

}  // namespace bitlathe
