#include "calibrate/calibration.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "bitlathe/version.h"
#include "calibrate/divergence.h"
#include "calibrate/smoothing_pass.h"
#include "calibrate/text_writer.h"
#include "core/checksum.h"
#include "core/fail.h"
#include "core/memory.h"
#include "core/parallel.h"
#include "core/sizes.h"
#include "engine/execute.h"

namespace bitlathe {
namespace {

constexpr std::size_t kHeldOutTokens = 2048;
// For the estimate of time. Stock kernels are slower than BLAS, and so are small batches.
constexpr double kStockSlowness = 1.7;
constexpr double kWritingSlowness = 2;

void save_chunks(const WorkFolder& work, const std::string& piece, const TextChunks& chunks) {
  std::vector<Token> tokens;
  for (const std::vector<Token>& chunk : chunks)
    tokens.insert(tokens.end(), chunk.begin(), chunk.end());
  work.save(piece, tokens);
}

TextChunks load_chunks(const WorkFolder& work, const std::string& piece, std::size_t length) {
  const std::vector<Token> tokens = work.load<Token>(piece).value_or(std::vector<Token>());
  TextChunks chunks;
  for (std::size_t at = 0; at < tokens.size(); at += length)
    chunks.emplace_back(&tokens[at], &tokens[at] + length);
  return chunks;
}

/// What is to be done, in chunks.
struct Extent {
  std::size_t chunk_tokens;
  std::size_t chunks;
  std::size_t held_out;
  bool writes_text;
};

double seconds_for(const RunnableModel& model, const LlamaGraph& graph, const Watched& watched,
                   const Extent& extent, const Workload& workload) {
  double sums = 0;
  double rounding = 0;
  double weights = 0;
  for (std::size_t stage = 0; stage < watched.size(); ++stage) {
    for (const std::size_t index : watched[stage]) {
      const InputSite& site = graph.stages()[stage].sites[index];
      const auto columns = static_cast<double>(site.columns);
      const auto width = static_cast<double>(feedback_width(site.columns));
      sums += columns * width * static_cast<double>(site.meetings);
      rounding += 2 * columns * width * width / 3 * static_cast<double>(site.matrices);
      for (const std::string& weight : site.weights) {
        weights += static_cast<double>(model.tensor(weight).meta.numel());
        rounding += width * static_cast<double>(model.tensor(weight).meta.numel());
      }
    }
  }
  const auto chunks = static_cast<double>(
      extent.chunks + (workload.measures_costs ? measuring_chunks(extent.chunks) : 0));
  const double probe =
      (Probes::kMostStreams + 8) *
      std::min(1.0, Probes::kMostTokens / static_cast<double>(extent.chunk_tokens));
  const double runs =
      chunks + static_cast<double>(workload.smooths ? smoothing_chunks(extent.chunks) : 0) +
      static_cast<double>(1 + workload.files) * (kStockSlowness + int{workload.locates_loss}) *
          static_cast<double>(extent.held_out) +
      probe * (int{workload.measures_costs} + int{workload.locates_loss}) +
      (extent.writes_text ? kWritingSlowness * static_cast<double>(extent.chunks + extent.held_out)
                          : 0);
  const double times = workload.types_per_weight + int{workload.measures_costs};
  return estimate_seconds(runs * run_operations(model, graph) + chunks * sums + times * rounding,
                          times * weights, model.context());
}

std::string duration_text(double seconds) {
  if (seconds < 120) return fmt::format("{:.0f} s", std::ceil(seconds));
  if (seconds < 7200) return fmt::format("{:.0f} minutes", seconds / 60);
  return fmt::format("{:.1f} hours", seconds / 3600);
}

void warn_of_few_tokens(const LlamaGraph& graph, std::size_t tokens,
                        std::vector<std::string>& warnings) {
  std::size_t widest = 0;
  for (const Stage& stage : graph.stages()) {
    for (const InputSite& site : stage.sites)
      widest = std::max(widest, feedback_width(site.columns));
  }
  if (tokens >= 2 * widest) return;
  warnings.push_back(fmt::format("{} tokens are few for inputs of {} columns; {} would lose less",
                                 tokens, widest, 4 * widest));
}

Calibration with_smoothing(Calibration run, const Workload& workload) {
  if (!workload.smooths) return run;
  SmoothingExponents exponents = measure_smoothing(run);
  if (workload.limit_smoothing) workload.limit_smoothing(exponents);
  run.smoothed = std::make_shared<SmoothedTensors>(run.model->stored(), exponents);
  run.model = std::make_unique<RunnableModel>(run.model->with(run.smoothed->tensors));
  return run;
}

}  // namespace

std::uint64_t model_checksum(const GgufModel& model, const Context& context) {
  return chained(checksum(lay_out_gguf(model.metadata, model.tensors).header),
                 checksum_of_finite(model.tensors, context));
}

std::shared_ptr<WorkFolder> open_work(const std::filesystem::path& output, std::uint64_t model,
                                      const TextSource& source, const CalibrationRecipe& recipe,
                                      std::string_view settings, bool is_dry_run) {
  const std::string print = fmt::format("{} {} {} {} {}", version(), model, source.fingerprint(),
                                        recipe.chunk_tokens, settings);
  // A dry run must leave the output's folder, and any work of an interrupted run there, alone.
  return std::make_shared<WorkFolder>(
      output, checksum(std::as_bytes(std::span(print))),
      is_dry_run ? WorkFolder::Use::Throwaway : WorkFolder::Use::Own);
}

Watched sites_of(const LlamaGraph& graph, std::span<const std::string> weights) {
  const std::set<std::string_view> wanted(weights.begin(), weights.end());
  Watched watched;
  for (const Stage& stage : graph.stages()) {
    std::vector<std::size_t>& sites = watched.emplace_back();
    for (std::size_t i = 0; i < stage.sites.size(); ++i) {
      if (std::ranges::any_of(stage.sites[i].weights,
                              [&](const std::string& name) { return wanted.contains(name); }))
        sites.push_back(i);
    }
  }
  return watched;
}

std::size_t measuring_chunks(std::size_t chunks) {
  return std::max(chunks / 4, std::clamp<std::size_t>(chunks - 1, 1, 4));
}

Calibration start_calibration(const GgufModel& stored, const CalibrationRecipe& recipe,
                              const TextSource* source, const Workload& workload,
                              std::shared_ptr<WorkFolder> work, const Context& context) {
  Calibration run = {std::make_unique<RunnableModel>(stored, recipe.device, context),
                     std::move(work), recipe.memory_limit};
  const RunnableModel& model = *run.model;
  const std::size_t length = model.chunk_tokens(recipe);
  const std::size_t held_out = std::clamp<std::size_t>(kHeldOutTokens / length, 1, 4);
  Budget budget(model);
  const auto prepare = [&] {
    run.text = prepare_text(*source, model.llama().vocabulary(), length, held_out,
                            text_writer(model, budget.left_of(run.memory_limit)));
  };
  if (source != nullptr && !source->has_own_text()) {
    prepare();
  } else {
    run.text = {
        load_chunks(*run.work, "text", length), load_chunks(*run.work, "held-out", length), {}};
  }
  const bool writes_text = run.text.chunks.empty() || run.text.held_out.empty();
  if (writes_text && source == nullptr)
    fail(ErrorCode::Io, "the text is missing from {}", run.work->path().string());
  const Extent extent = {
      length,
      writes_text ? divide_up(source->tokens(), length) + divide_up(source->added_tokens(), length)
                  : run.text.chunks.size(),
      writes_text ? held_out : run.text.held_out.size(), writes_text};

  // Any text has the graphs of the real one.
  const TextChunks sample = {std::vector<Token>(length)};
  const auto graph = model.trace(sample, length);
  const Watched watched = sites_of(*graph, workload.weights);
  budget.add_pass(*graph, extent.chunks, watched, Hessian::Form::Full);
  budget.add_comparison(*model.trace(sample, scored_outputs(length)), extent.held_out,
                        workload.locates_loss);
  if (workload.measures_costs || workload.locates_loss) {
    const Probes probes(model, sample.front());
    budget.add_probes(probes);
    if (workload.measures_costs)
      budget.add_pass(*graph, measuring_chunks(extent.chunks), watched, Hessian::Form::Full,
                      &probes);
  }
  if (writes_text) budget.add_writing();
  run.resources = budget.share_out(run.memory_limit, run.work->path());
  if (source == nullptr) return with_smoothing(std::move(run), workload);

  const std::size_t writing =
      writes_text ? budget.base() + most_writing_bytes(model, source->tokens() + held_out * length)
                  : 0;
  // The rounded tensors are on disk twice, for a while.
  report_notice(
      context,
      fmt::format(
          "calibrating on {} tokens: about {} of memory, {} of disk and {}{}; if it is "
          "interrupted, the same command goes on from where it was",
          extent.chunks * length,
          megabytes(std::max(budget.peak(run.resources), std::min(writing, run.memory_limit))),
          megabytes(workload.output_bytes + workload.rounded_bytes + budget.disk(run.resources)),
          duration_text(seconds_for(model, *graph, watched, extent, workload)),
          model.llama().is_on_cpu() ? ""
                                    : fmt::format(" at the CPU's speed, though it runs on {}",
                                                  model.llama().device_name())));
  if (writes_text) {
    prepare();
    share_text(run);
  }
  warn_of_few_tokens(*graph, run.text.chunks.size() * length, run.text.warnings);
  return with_smoothing(std::move(run), workload);
}

void share_text(const Calibration& calibration) {
  save_chunks(*calibration.work, "held-out", calibration.text.held_out);
  save_chunks(*calibration.work, "text", calibration.text.chunks);
}

Evaluator evaluator_for(std::shared_ptr<const Calibration> calibration, Record fields) {
  return [run = std::move(calibration), first = std::move(fields)](
             std::span<const GgufModel> written, std::span<Outcome> outcomes) {
    // As it was before any smoothing, which is thereby judged too.
    const RunnableModel model = run->model->with(run->model->stored().tensors);
    if (!outcomes.empty() && !is_packed_checkpoint(written.front()))
      measure_divergences(model, run->text.held_out, outcomes, run->memory_limit);
    std::vector<Record> records =
        compare_predictions(model, written, run->text.held_out, run->resources, !outcomes.empty());
    for (Record& record : records) record.insert(record.begin(), first.begin(), first.end());
    return records;
  };
}

}  // namespace bitlathe
