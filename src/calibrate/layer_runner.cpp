#include "calibrate/layer_runner.h"

#include <algorithm>

#include "core/parallel.h"
#include "core/sizes.h"

namespace bitlathe {

std::size_t LayerRunner::bytes_for(const LlamaGraph& graph, std::size_t runs) {
  std::size_t largest = 0;
  for (const Stage& stage : std::span(graph.stages()).first(graph.stages().size() - 1))
    largest = std::max(largest, stage.state_bytes);
  return largest * runs;
}

LayerRunner::LayerRunner(const RunnableModel& model, const LlamaGraph& graph, std::size_t runs,
                         const Resources& resources, const StageHooks* hooks)
    : model_(model),
      graph_(graph),
      runs_(runs),
      resources_(resources),
      hooks_(hooks),
      slot_bytes_(bytes_for(graph, 1)),
      states_(slot_bytes_ * runs, resources.state_folder) {}

State LayerRunner::state(std::size_t run) const {
  State state(stage_ == 0 ? 0 : graph_.stages()[stage_ - 1].state_bytes);
  states_.read(run * slot_bytes_, state);
  return state;
}

void LayerRunner::skip_to(std::size_t stage, const std::function<State(std::size_t)>& state_of) {
  for (std::size_t run = 0; run < runs_; ++run) states_.write(run * slot_bytes_, state_of(run));
  stage_ = stage;
}

void LayerRunner::advance(const StageWeights& weights, Kernels kernels,
                          std::span<const std::size_t> watched, const Observer& observer) {
  const StageJob job = {graph_, stage_, weights, kernels, watched, !at_last_stage(), hooks_};
  // As few as need no more turns, so that the last turn leaves few threads idle.
  const auto workers = model_.make_workers(divide_up(runs_, divide_up(runs_, resources_.runners)));
  // What the workers saw is handed on in order, so that sums do not depend on their number.
  const std::size_t turn = watched.empty() ? runs_ : workers.size();
  for (std::size_t first = 0; first < runs_ && (job.wants_state || !watched.empty());
       first += turn) {
    std::vector<std::vector<SiteRows>> seen(std::min(turn, runs_ - first));
    for_each_on_workers(
        model_.context(), {}, seen.size(), workers.size(), [&](std::size_t i, std::size_t worker) {
          StageResult result = workers[worker]->run(job, first + i, state(first + i));
          states_.write((first + i) * slot_bytes_, result.state);
          seen[i] = std::move(result.seen);
        });
    if (!watched.empty()) std::ranges::for_each(seen, observer);
  }
  ++stage_;
}

}  // namespace bitlathe
