#include "calibrate/runner.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "bitlathe/version.h"
#include "calibrate/probe.h"
#include "calibrate/tensor_rounder.h"
#include "core/fail.h"
#include "core/memory.h"
#include "core/parallel.h"
#include "core/sizes.h"

namespace bitlathe {
namespace {

constexpr std::size_t kHeldOutChunks = 4;
// For the estimate of time alone: weights that one thread rounds in a second.
constexpr double kRoundingRate = 20e6;

std::size_t total_bytes(std::span<const InputSite> sites) {
  std::size_t bytes = 0;
  for (const InputSite& site : sites) bytes += site.bytes();
  return bytes;
}

Runner share_out_memory(Runner runner, const Workload& workload, int threads) {
  ModelPool& pool = runner.pool;
  std::size_t widest = 0;
  std::size_t largest_site = 0;
  for (const InputSite& site : runner.sites) {
    widest = std::max(widest, site.columns);
    largest_site = std::max(largest_site, site.bytes());
  }
  std::size_t largest_tensor = 0;
  for (const StoredTensor& tensor : workload.tensors)
    largest_tensor = std::max(largest_tensor, tensor.meta.byte_size());
  // A weight is resident while it is used. Measuring keeps a changed copy of it too, and logits.
  const std::size_t logits = pool[0].chunk_tokens() * pool[0].vocabulary_size() * sizeof(float);
  const std::size_t running = pool.bytes_per_copy() + largest_tensor;
  const bool probes = workload.measures_costs || workload.locates_loss;
  const std::size_t each =
      running + TensorRounder::bytes_for(widest, threads) + (probes ? largest_tensor + logits : 0);
  const std::size_t fixed = kProgramBytes + (probes ? logits : 0);

  // In the end the model and its quantized form run side by side.
  const std::size_t least = std::max(fixed + each + largest_site, kProgramBytes + 2 * running);
  if (least > runner.memory_limit) {
    fail(ErrorCode::LimitExceeded,
         "calibrating this model needs more than {} of memory; give --max-memory {} or more",
         megabytes(runner.memory_limit), megabytes(round_up(least + least / 50, 1'000'000)));
  }
  // More copies, unless they leave so little for the Hessians that the passes multiply.
  const std::size_t spare = runner.memory_limit - fixed;
  const std::size_t reserved =
      std::max(largest_site, std::min(spare / 2, total_bytes(runner.sites)));
  pool.resize(pool.copies_within(spare - reserved, each));
  runner.hessian_bytes = spare - pool.size() * each;
  return runner;
}

std::string estimate(const Runner& runner, const Workload& workload, std::size_t text_chunks,
                     bool writes_text, int threads) {
  const std::size_t all_sites = total_bytes(runner.sites);
  const std::size_t chunk_tokens = runner.pool[0].chunk_tokens();
  double weights = 0;
  for (const StoredTensor& tensor : workload.tensors)
    weights += static_cast<double>(tensor.meta.numel());

  // On average a pass stops halfway through the model, but the last goes all the way.
  const std::size_t passes = divide_up(std::max<std::size_t>(all_sites, 1), runner.hessian_bytes);
  const auto text = static_cast<double>(text_chunks);
  double chunks =
      text * static_cast<double>(passes + 1) / 2 * (workload.measures_costs && passes > 1 ? 2 : 1) +
      2 * kHeldOutChunks + (writes_text ? 3 * text : 0);
  const std::size_t probed = runner.pool[0].products().size();
  chunks += static_cast<double>(probed * Probe::tokens_for(probed, runner.pool[0])) /
            static_cast<double>(chunk_tokens) * 1.5 *
            (int{workload.measures_costs} + int{workload.locates_loss});
  const double seconds = chunks * runner.pool.seconds_per_chunk() +
                         weights * (workload.measures_costs ? 3 : 1) / kRoundingRate / threads;
  return fmt::format(
      "calibrating on {} tokens: about {} of memory, {} of disk and {}; if it is interrupted, the "
      "same command goes on from where it was",
      text_chunks * chunk_tokens,
      megabytes(runner.memory_limit - runner.hessian_bytes +
                std::min(all_sites, runner.hessian_bytes)),
      megabytes(workload.disk_bytes),
      seconds < 120 ? fmt::format("{:.0f} s", std::ceil(seconds))
                    : fmt::format("{:.0f} minutes", seconds / 60));
}

/// Text that the model wrote is kept, since another memory limit could change it.
Text own_text(const Runner& runner, const TextSource& source, const WorkFolder& work) {
  const std::size_t length = runner.pool[0].chunk_tokens();
  Text text = prepare_text(
      source, runner.pool[0].vocabulary(), length, kHeldOutChunks,
      work.has("text") ? [](auto, auto, const auto&) {} : runner.pool.writer(runner.hessian_bytes));
  std::vector<Token> saved = work.has("text") ? work.load<Token>("text") : std::vector<Token>();
  std::size_t end = 0;
  for (TextChunks* part : {&text.chunks, &text.held_out}) {
    for (std::vector<Token>& chunk : *part) {
      if (saved.size() < (end += length)) saved.insert(saved.end(), chunk.begin(), chunk.end());
      std::copy_n(&saved[end - length], length, chunk.begin());
    }
  }
  work.save("text", saved);
  return text;
}

}  // namespace

TextSource read_text_source(const CalibrationRecipe& recipe,
                            std::span<const StoredTensor> tensors) {
  // Enough samples for the Hessian of the widest input, unless the user knows better.
  std::size_t tokens = kDefaultTokens;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.meta.shape().size() > 1) tokens = std::max(tokens, 4 * tensor.meta.row_length());
  }
  return {recipe.data, recipe.tokens != 0 ? recipe.tokens : tokens, recipe.chunk_tokens};
}

std::string work_fingerprint(std::span<const std::filesystem::path> files,
                             const TextSource& source) {
  std::string print = fmt::format("bitlathe {}\n{}\n", version(), source.fingerprint());
  for (const std::filesystem::path& file : files) {
    print += fmt::format("{} {} {}\n", std::filesystem::canonical(file).string(),
                         std::filesystem::file_size(file),
                         std::filesystem::last_write_time(file).time_since_epoch().count());
  }
  return print;
}

Runner start_runner(const std::filesystem::path& runnable, const TextSource& source,
                    const Workload& workload, const WorkFolder& work, const Context& context) {
  ModelPool pool(runnable, context);
  const std::size_t chunk_tokens = pool[0].chunk_tokens();
  const bool writes = source.has_own_text();
  Text text;
  if (!writes) text = prepare_text(source, pool[0].vocabulary(), chunk_tokens, kHeldOutChunks, {});
  std::vector<InputSite> sites = find_input_sites(pool[0]);
  Runner runner = share_out_memory({std::move(pool), std::move(sites), workload.memory_limit},
                                   workload, context.threads());
  const std::size_t used = writes ? divide_up(source.tokens(), chunk_tokens) : text.chunks.size();
  report_notice(context, estimate(runner, workload, used, writes, context.threads()));
  if (writes) text = own_text(runner, source, work);

  runner.text = std::move(text.chunks);
  runner.held_out = std::move(text.held_out);
  runner.warnings = std::move(text.warnings);
  const auto widest = std::ranges::max_element(runner.sites, {}, &InputSite::columns);
  if (widest != runner.sites.end() && used * chunk_tokens < 2 * widest->columns) {
    runner.warnings.push_back(
        fmt::format("{} tokens are few for inputs of {} columns; {} would lose less",
                    used * chunk_tokens, widest->columns, 4 * widest->columns));
  }
  return runner;
}

}  // namespace bitlathe
