#include "calibrate/rounding_pass.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <map>

#include "calibrate/tensor_rounder.h"
#include "core/memory.h"
#include "core/parallel.h"

namespace bitlathe {
namespace {

// States are saved this often, so that going on need not run the finished layers again.
constexpr std::chrono::minutes kSavingInterval(5);

/// Saved beside a tensor's bytes.
struct RoundingNote {
  Coverage coverage;
  float largest_block_sum;
  DType dtype;
  FeedbackFactor::Quality quality;
};

bool is_rounded(const PlannedTensor& tensor) {
  return !tensor.copied() && codec_of(tensor.dtype).block_format != nullptr;
}

std::string tensor_piece(const Plan& plan, std::size_t tensor) {
  return fmt::format("{}.{}", tensor, dtype_name(plan.tensors[tensor].dtype));
}

std::string note_piece(const Plan& plan, std::size_t tensor) {
  return tensor_piece(plan, tensor) + ".note";
}

std::string state_piece(std::size_t stage, std::size_t chunk) {
  return fmt::format("state.{}.{}", stage, chunk);
}

/// By name, the tensors of these stages that have a Hessian.
using TensorIndices = std::map<std::string, std::size_t>;

TensorIndices tensors_at_sites(const Plan& plan, const LlamaGraph& graph, Interval stages) {
  TensorIndices all;
  for (std::size_t i = 0; i < plan.tensors.size(); ++i) {
    if (is_rounded(plan.tensors[i])) all[plan.tensors[i].source->name] = i;
  }
  TensorIndices found;
  for (std::size_t stage = stages.first; stage < stages.end; ++stage) {
    for (const InputSite& site : graph.stages()[stage].sites) {
      for (const std::string& weight : site.weights) found.insert(all.extract(weight));
    }
  }
  return found;
}

TensorIndices unsaved(TensorIndices tensors, const Plan& plan, const WorkFolder& work) {
  std::erase_if(tensors, [&](const auto& entry) {
    return work.has(note_piece(plan, entry.second)) && work.has(tensor_piece(plan, entry.second));
  });
  return tensors;
}

Watched sites_of(const LlamaGraph& graph, const TensorIndices& tensors) {
  std::vector<std::string> names;
  for (const auto& [name, index] : tensors) names.push_back(name);
  return sites_of(graph, names);
}

/// From the first stage that is watched to the last.
Interval watched_range(const Watched& watched) {
  Interval range = {watched.size(), 0};
  for (std::size_t stage = 0; stage < watched.size(); ++stage) {
    if (!watched[stage].empty()) range = {std::min(range.first, stage), stage + 1};
  }
  return range;
}

std::unique_ptr<LlamaGraph> trace_text(const Calibration& calibration, Interval chunks) {
  const std::span text(calibration.text.chunks);
  return calibration.model->trace(text.subspan(chunks.first, chunks.end - chunks.first),
                                  text.front().size());
}

void start_from_saved_states(LayerRunner& runner, std::size_t latest, const WorkFolder& work) {
  for (std::size_t stage = latest; stage > 0; --stage) {
    std::size_t whole = 0;
    while (whole < runner.runs() && work.has(state_piece(stage, whole))) ++whole;
    if (whole < runner.runs()) continue;
    runner.skip_to(
        stage, [&](std::size_t run) { return work.require<std::byte>(state_piece(stage, run)); });
    return;
  }
}

void round_and_save(const SiteInputs& inputs, const Plan& plan, const TensorIndices& tensors,
                    const Calibration& calibration) {
  std::vector<RoundingJob> jobs;
  for (const std::string& name : inputs.site().weights) {
    if (!tensors.contains(name)) continue;
    const PlannedTensor& tensor = plan.tensors[tensors.at(name)];
    jobs.push_back({&tensor, &codec_of(safe_type(tensor.dtype, inputs))});
  }
  const std::vector<RoundedTensor> results =
      round_site(inputs, jobs, calibration.resources.rounders, calibration.model->context());
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    const std::string& name = jobs[i].tensor->source->name;
    calibration.work->save(tensor_piece(plan, tensors.at(name)), results[i].bytes);
    calibration.work->save<RoundingNote>(note_piece(plan, tensors.at(name)),
                                         {{inputs.coverage(name), inputs.largest_block_sum(),
                                           jobs[i].codec->dtype, results[i].quality}});
  }
}

void run_pass(const Plan& plan, const TensorIndices& tensors, const LlamaGraph& graph,
              const Calibration& calibration) {
  const RunnableModel& model = *calibration.model;
  const WorkFolder& work = *calibration.work;
  const Watched watched = sites_of(graph, tensors);
  const Interval stages = watched_range(watched);
  if (tensors.empty()) return;
  LayerRunner runner(model, graph, calibration.text.chunks.size(), calibration.resources);
  start_from_saved_states(runner, stages.first, work);

  auto last_saved = std::chrono::steady_clock::now();
  std::size_t saved_stage = 0;
  for (std::size_t stage = runner.stage(); stage < stages.end; ++stage) {
    report_progress(model.context(), {"rounding layers", stage, watched.size()});
    if (std::chrono::steady_clock::now() - last_saved > kSavingInterval) {
      for (std::size_t run = 0; run < runner.runs(); ++run)
        work.save(state_piece(stage, run), runner.state(run));
      for (std::size_t run = 0; run < runner.runs(); ++run)
        work.remove(state_piece(saved_stage, run));
      saved_stage = stage;
      last_saved = std::chrono::steady_clock::now();
    }
    auto sites =
        gather_inputs(runner, model.load(graph, stage), watched[stage], Hessian::Form::Full);
    for (std::unique_ptr<SiteInputs>& inputs : sites) {
      release_freed_memory();
      round_and_save(*std::exchange(inputs, nullptr), plan, tensors, calibration);
    }
    release_freed_memory();
  }
}

void apply_note(const RoundingNote& note, PlannedTensor& tensor,
                std::vector<std::string>& warnings) {
  using enum FeedbackFactor::Quality;
  if (note.quality != Full) {
    warnings.push_back(
        fmt::format("the inputs of \"{}\" are nearly dependent, so {}", tensor.source->name,
                    note.quality == Damped ? "its error feedback is damped more than usual"
                                           : "it is rounded without error feedback"));
  }
  if (note.dtype == tensor.dtype) return;
  tensor.reason = fmt::format("its inputs would overflow {}", dtype_name(tensor.dtype));
  warnings.push_back(fmt::format(
      "32 inputs of \"{}\" add up to {:.0f}, and for {} llama.cpp keeps that sum in f16; it is {} "
      "instead",
      tensor.source->name, note.largest_block_sum, dtype_name(tensor.dtype),
      dtype_name(note.dtype)));
  tensor.dtype = note.dtype;
}

}  // namespace

std::vector<std::string> rounded_names(const Plan& plan) {
  std::vector<std::string> names;
  for (const PlannedTensor& tensor : plan.tensors) {
    if (is_rounded(tensor)) names.push_back(tensor.source->name);
  }
  return names;
}

void save_states(const Calibration& calibration, Interval chunks,
                 std::span<const std::size_t> stages) {
  const auto graph = trace_text(calibration, chunks);
  LayerRunner runner(*calibration.model, *graph, chunks.end - chunks.first, calibration.resources);
  for (const std::size_t stage : stages) {
    while (runner.stage() < stage)
      runner.advance(calibration.model->load(*graph, runner.stage()), Kernels::Fast);
    for (std::size_t run = 0; run < runner.runs(); ++run)
      calibration.work->save(state_piece(stage, chunks.first + run), runner.state(run));
  }
}

void round_stages(const Plan& plan, const Calibration& calibration, Interval stages) {
  const auto graph = trace_text(calibration, {0, calibration.text.chunks.size()});
  run_pass(plan, unsaved(tensors_at_sites(plan, *graph, stages), plan, *calibration.work), *graph,
           calibration);
}

RoundedPlan round_tensors(Plan plan, const Calibration& calibration,
                          const std::function<void(Interval)>& share_work) {
  const WorkFolder& work = *calibration.work;
  const auto graph = trace_text(calibration, {0, calibration.text.chunks.size()});
  const TensorIndices all = tensors_at_sites(plan, *graph, {0, graph->stages().size()});
  TensorIndices left = unsaved(all, plan, work);
  const std::size_t resumed = all.size() - left.size();
  if (resumed != 0) {
    report_notice(calibration.model->context(),
                  fmt::format("resuming: {} of {} tensors are done", resumed, all.size()));
  }
  if (!left.empty()) {
    share_work(watched_range(sites_of(*graph, left)));
    left = unsaved(left, plan, work);
  }
  run_pass(plan, left, *graph, calibration);

  Coverage coverage;
  std::ranges::copy(calibration.text.warnings, std::back_inserter(plan.warnings));
  for (const auto& [name, index] : all) {
    const RoundingNote note = work.require<RoundingNote>(note_piece(plan, index)).front();
    plan.tensors[index].encoded = work.path() / tensor_piece(plan, index);
    apply_note(note, plan.tensors[index], plan.warnings);
    coverage.add(note.coverage);
  }
  coverage.warn(plan.warnings);
  std::exchange(plan.lay_out_again, {})(plan);
  return {std::move(plan), coverage, resumed};
}

}  // namespace bitlathe
