#include "calibrate/importance_pass.h"

#include <numeric>

#include "calibrate/budget.h"
#include "core/parallel.h"

namespace bitlathe {

Importances gather_importances(const RunnableModel& model, std::span<const std::vector<Token>> text,
                               std::size_t memory_limit, const std::filesystem::path& folder) {
  const auto graph = model.trace(text, text.front().size());
  Watched watched;
  for (const Stage& stage : graph->stages()) {
    std::vector<std::size_t>& sites = watched.emplace_back(stage.sites.size());
    std::iota(sites.begin(), sites.end(), 0);
  }
  Budget budget(model);
  budget.add_pass(*graph, text.size(), watched, Hessian::Form::Diagonal);
  LayerRunner runner(model, *graph, text.size(), budget.share_out(memory_limit, folder));

  Importances found;
  for (std::size_t stage = 0; stage < watched.size(); ++stage) {
    report_progress(model.context(), {"running layers", stage, watched.size()});
    for (const auto& inputs : gather_inputs(runner, model.load(*graph, stage), watched[stage],
                                            Hessian::Form::Diagonal)) {
      const std::span<const Hessian> hessians = inputs->own_hessians();
      for (const std::string& weight : inputs->site().weights) {
        found.entries.push_back({weight, {hessians.begin(), hessians.end()}});
        found.coverage.add(inputs->coverage(weight));
      }
    }
  }
  return found;
}

}  // namespace bitlathe
