// Each tensor's sensitivity is measured once, with one type. Other types are taken to differ from
// it as their errors in the tensor's products do.
#include "calibrate/cost_pass.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "calibrate/tensor_rounder.h"
#include "core/memory.h"
#include "core/parallel.h"
#include "files/stored/decoded.h"

namespace bitlathe {
namespace {

constexpr DType kProbeType = DType::Q4_0;
// What the probe did not reach, such as a rare expert, still counts for a little.
constexpr double kLeastDivergence = 1e-7;
constexpr double kLostDivergence = 1e3;

/// One use of a tensor. A tied embedding has two.
struct ProbedUse {
  std::size_t tensor;
  std::vector<double> loss_ratios;
};

StoredTensor in_memory(const StoredTensor& source, DType dtype, std::vector<std::byte> bytes) {
  const auto held = std::make_shared<const std::vector<std::byte>>(std::move(bytes));
  return {source.name, TensorMeta::from_shape(source.meta.shape(), dtype),
          [held](std::size_t offset, std::span<std::byte> out) {
            std::copy_n(held->data() + offset, out.size(), out.data());
          }};
}

class CostPass {
 public:
  CostPass(const Plan& plan, const Candidates& candidates, const Calibration& calibration)
      : plan_(plan), candidates_(candidates), calibration_(calibration) {
    for (std::size_t i = 0; i < candidates.size(); ++i) {
      if (!candidates[i].empty()) index_of_[plan.tensors[i].source->name] = i;
    }
  }

  Costs run() {
    const RunnableModel& model = *calibration_.model;
    const TextChunks& text = calibration_.text.chunks;
    const std::size_t runs = measuring_chunks(text.size());
    const auto graph = model.trace(std::span(text).first(runs), text.front().size());
    Probes probes(model, text.back());
    LayerRunner runner(model, *graph, runs, calibration_.resources);
    std::vector<std::string> names;
    names.reserve(index_of_.size());
    for (const auto& [name, index] : index_of_) names.push_back(name);
    const Watched watched = sites_of(*graph, names);
    for (std::size_t stage = 0; stage < watched.size(); ++stage) {
      report_progress(model.context(), {"measuring layers", stage, watched.size()});
      const StageWeights weights = model.load(*graph, stage);
      const std::vector<Probes::Change> changes =
          round_stage(graph->stages()[stage],
                      gather_inputs(runner, weights, watched[stage], Hessian::Form::Full,
                                    /*measures_activation_rounding=*/true));
      release_freed_memory();
      probes.advance(weights, changes, calibration_.resources.runners);
    }
    return costs_from(probes.divergences());
  }

 private:
  [[nodiscard]] RoundingJob job_for(std::size_t tensor) const {
    return {&plan_.tensors[tensor], &codec_of(kProbeType), candidates_[tensor]};
  }

  std::vector<Probes::Change> round_stage(const Stage& stage,
                                          std::vector<std::unique_ptr<SiteInputs>> sites) {
    const Context& context = calibration_.model->context();
    std::set<std::string> left(stage.weights.begin(), stage.weights.end());
    left.insert(stage.tables.begin(), stage.tables.end());
    std::erase_if(left, [&](const std::string& name) { return !index_of_.contains(name); });

    std::vector<Probes::Change> changes;
    const auto add = [&](std::size_t tensor, StoredTensor rounded, std::vector<double> ratios) {
      changes.push_back(
          {uses_.size(), recoded(std::move(rounded), plan_.tensors[tensor].source->meta.dtype())});
      uses_.push_back({tensor, std::move(ratios)});
    };
    for (std::unique_ptr<SiteInputs>& inputs : sites) {
      std::vector<RoundingJob> jobs;
      for (const std::string& name : inputs->site().weights) {
        if (left.erase(name) != 0) jobs.push_back(job_for(index_of_.at(name)));
      }
      std::vector<RoundedTensor> results(jobs.size());
      round_site(*inputs, jobs, calibration_.resources.rounders, context,
                 [&](std::size_t job, RoundedTensor result) { results[job] = std::move(result); });
      for (std::size_t i = 0; i < jobs.size(); ++i) {
        const StoredTensor& source = *jobs[i].tensor->source;
        const std::size_t tensor = index_of_.at(source.name);
        for (std::size_t type = 0; type < candidates_[tensor].size(); ++type) {
          if (safe_type(candidates_[tensor][type]->dtype, *inputs) !=
              candidates_[tensor][type]->dtype)
            results[i].loss_ratios[type] = kLostDivergence / kLeastDivergence;
        }
        add(tensor, in_memory(source, kProbeType, std::move(results[i].bytes)),
            std::move(results[i].loss_ratios));
      }
      inputs.reset();
    }
    for (const std::string& name : left) {
      const std::size_t tensor = index_of_.at(name);
      add(tensor, recoded(*plan_.tensors[tensor].source, kProbeType),
          plain_loss_ratios(job_for(tensor), context));
    }
    return changes;
  }

  Costs costs_from(const std::map<std::size_t, double>& found) {
    std::vector<double> divergences(uses_.size());
    for (const auto& [use, divergence] : found)
      divergences[use] = kLeastDivergence + std::min(divergence, kLostDivergence);
    Costs costs(candidates_.size());
    const auto add = [&](const ProbedUse& use, double divergence) {
      costs[use.tensor].resize(use.loss_ratios.size());
      for (std::size_t i = 0; i < use.loss_ratios.size(); ++i)
        costs[use.tensor][i] += divergence * use.loss_ratios[i];
    };
    for (std::size_t i = 0; i < uses_.size(); ++i) add(uses_[i], divergences[i]);

    // A tensor that no text runs, as in a layer that drafts tokens, counts as a typical one.
    std::ranges::sort(divergences);
    const double typical = divergences.empty() ? 1 : divergences[divergences.size() / 2];
    for (const auto& [name, tensor] : index_of_) {
      if (!costs[tensor].empty()) continue;
      add({tensor, plain_loss_ratios(job_for(tensor), calibration_.model->context())}, typical);
    }
    return costs;
  }

  const Plan& plan_;
  const Candidates& candidates_;
  const Calibration& calibration_;
  std::map<std::string, std::size_t> index_of_;
  std::vector<ProbedUse> uses_;
};

}  // namespace

Costs measure_costs(const Plan& plan, const Candidates& candidates,
                    const Calibration& calibration) {
  std::vector<double> all = calibration.work->load<double>("costs").value_or(std::vector<double>());
  if (all.empty()) {
    for (const std::vector<double>& costs : CostPass(plan, candidates, calibration).run())
      all.insert(all.end(), costs.begin(), costs.end());
    calibration.work->save("costs", all);
  }
  Costs costs;
  const double* next = all.data();
  for (const std::vector<const Codec*>& types : candidates) {
    costs.emplace_back(next, next + types.size());
    next += types.size();
  }
  return costs;
}

}  // namespace bitlathe
