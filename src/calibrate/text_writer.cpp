#include "calibrate/text_writer.h"

#include <algorithm>
#include <numeric>

#include "core/memory.h"
#include "core/parallel.h"
#include "core/sizes.h"

namespace bitlathe {
namespace {

// llama.cpp's limit.
constexpr std::size_t kMostSequences = 256;
constexpr std::size_t kLongestSequence = 256;
constexpr std::size_t kUsualSequence = 128;

struct WritingNeeds {
  explicit WritingNeeds(const RunnableModel& model) {
    const auto graph = model.trace(TextChunks{{0}}, 1);
    std::size_t work = 0;
    for (const Stage& stage : graph->stages()) {
      stages.push_back(model.weight_bytes(stage));
      work = std::max(work, stage.work_bytes);
    }
    // llama.cpp keeps room for the logits too, and so does the caller.
    per_sequence =
        model.llama().cache_bytes(kLongestSequence) + work + 2 * graph->stages().back().state_bytes;
  }

  /// The weights of each.
  std::vector<std::size_t> stages;
  std::size_t per_sequence;
};

/// Runs one step of a batch. The weights of the first `kept_stages` stay loaded.
State run_step(const RunnableModel& model, const LlamaGraph& graph, LlamaWorker& worker,
               std::size_t kept_stages, std::vector<StageWeights>& kept) {
  State state;
  for (std::size_t stage = 0; stage < graph.stages().size(); ++stage) {
    const StageWeights weights = stage < kept.size() ? kept[stage] : model.load(graph, stage);
    if (stage == kept.size() && stage < kept_stages) kept.push_back(weights);
    state = worker.run({graph, stage, weights, Kernels::Fast}, 0, state).state;
  }
  return state;
}

void write_text(const RunnableModel& model, std::size_t bytes, std::size_t sequences,
                std::size_t length, const NextToken& next) {
  const WritingNeeds needs(model);
  if (!model.llama().is_on_cpu())
    bytes = std::min(bytes, model.llama().free_device_bytes() / 4 * 3);
  // Every step goes through all the weights, so memory is best spent on sequences.
  std::size_t spare = bytes - std::min(bytes, std::ranges::max(needs.stages));
  const std::size_t batches =
      divide_up(sequences, std::clamp<std::size_t>(spare / needs.per_sequence, 1, kMostSequences));
  spare -= std::min(spare, divide_up(sequences, batches) * needs.per_sequence);
  std::size_t kept_stages = 0;
  while (kept_stages < needs.stages.size() && needs.stages[kept_stages] <= spare)
    spare -= needs.stages[kept_stages++];

  const Context& context = model.context();
  const std::size_t vocabulary = model.llama().vocabulary().size();
  const auto worker = model.llama().make_worker(context.threads());
  std::vector<StageWeights> kept;
  for (std::size_t batch = 0; batch < batches; ++batch) {
    const std::size_t first = sequences * batch / batches;
    std::vector<Token> tokens(sequences * (batch + 1) / batches - first);
    const LlamaModel::Stepper step = model.llama().start_sequences(tokens.size(), length);
    State logits;
    for (std::size_t position = 0; position < length; ++position) {
      report_progress(context, {"writing text", batch * length + position, batches * length});
      if (position != 0) logits = run_step(model, *step(tokens), *worker, kept_stages, kept);
      const std::size_t size = position != 0 ? vocabulary : 0;
      parallel_for(context, tokens.size(), 1, [&](std::size_t i, std::size_t) {
        tokens[i] = next(first + i, position, as_floats(logits).subspan(i * size, size));
      });
    }
  }
}

}  // namespace

TextWriter text_writer(const RunnableModel& model, std::size_t bytes) {
  return [&model, bytes](std::size_t sequences, std::size_t length, const NextToken& next) {
    write_text(model, bytes, sequences, length, next);
    release_freed_memory();
  };
}

std::size_t least_writing_bytes(const RunnableModel& model) {
  const WritingNeeds needs(model);
  return std::ranges::max(needs.stages) + needs.per_sequence;
}

std::size_t most_writing_bytes(const RunnableModel& model, std::size_t tokens) {
  const WritingNeeds needs(model);
  return std::reduce(needs.stages.begin(), needs.stages.end()) +
         needs.per_sequence * std::min(divide_up(tokens, kUsualSequence), kMostSequences);
}

}  // namespace bitlathe
