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

TextChunks own_text(const Runner& runner, std::size_t count, const WorkFolder& work,
                    const Context& context) {
  if (work.has("text")) return cut_tokens(runner.pool[0], work.load<Token>("text"));
  TextChunks chunks = sample_text(runner.pool, count, runner.hessian_bytes, context);
  std::vector<Token> tokens;
  for (const std::vector<Token>& chunk : chunks)
    tokens.insert(tokens.end(), chunk.begin(), chunk.end());
  work.save("text", tokens);
  return chunks;
}

}  // namespace

TextSource read_text_source(const CalibrationRecipe& recipe,
                            std::span<const StoredTensor> tensors) {
  // Enough samples for the Hessian of the widest input, unless the user knows better.
  std::size_t tokens = kDefaultTokens;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.meta.shape().size() > 1) tokens = std::max(tokens, 4 * tensor.meta.row_length());
  }
  tokens = std::min<std::size_t>(recipe.tokens != 0 ? recipe.tokens : tokens, INT32_MAX);
  if (recipe.data == kOwnText) return {recipe.data, std::nullopt, tokens};
  return {recipe.data, read_text(recipe.data, tokens + kDefaultTokens), tokens};
}

std::string work_fingerprint(std::span<const std::filesystem::path> files,
                             const TextSource& source) {
  std::string print = fmt::format("bitlathe {}\n{} tokens of text {:x}\n", version(), source.tokens,
                                  source.text ? std::hash<std::string>()(*source.text) : 0);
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
  const std::size_t wanted = divide_up(source.tokens, chunk_tokens);
  // A short text gives up an eighth, and at least one chunk.
  const auto used_of = [&](std::size_t count) {
    return std::min(wanted, count - std::clamp<std::size_t>(count / 8, 1, kHeldOutChunks));
  };
  TextChunks chunks;
  if (source.text)
    chunks = cut_text(pool[0], *source.text, source.name, 2, wanted + kHeldOutChunks);
  std::vector<InputSite> sites = find_input_sites(pool[0]);
  Runner runner = share_out_memory({std::move(pool), std::move(sites), workload.memory_limit},
                                   workload, context.threads());
  const std::size_t used = source.text ? used_of(chunks.size()) : wanted;
  report_notice(context, estimate(runner, workload, used, !source.text, context.threads()));
  if (!source.text) chunks = own_text(runner, wanted + kHeldOutChunks, work, context);

  const auto split = chunks.begin() + static_cast<std::ptrdiff_t>(used);
  runner.text.assign(chunks.begin(), split);
  runner.held_out.assign(split, chunks.end());
  const auto widest = std::ranges::max_element(runner.sites, {}, &InputSite::columns);
  if (widest != runner.sites.end() && used * chunk_tokens < 2 * widest->columns) {
    runner.warnings.push_back(
        fmt::format("{} tokens are few for inputs of {} columns; {} would lose less",
                    used * chunk_tokens, widest->columns, 4 * widest->columns));
  }
  return runner;
}

}  // namespace bitlathe
