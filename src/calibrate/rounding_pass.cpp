#include "calibrate/rounding_pass.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <set>

#include "calibrate/tensor_rounder.h"
#include "core/memory.h"
#include "core/parallel.h"
#include "report/fields.h"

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
  return !tensor.copied() && !tensor.on_levels && codec_of(tensor.dtype).block_format != nullptr;
}

std::string tensor_piece(TensorRounding rounding) {
  return fmt::format("{}.{}", rounding.tensor, dtype_name(rounding.dtype));
}

std::string note_piece(TensorRounding rounding) { return tensor_piece(rounding) + ".note"; }

std::string state_piece(std::size_t stage, std::size_t chunk) {
  return fmt::format("state.{}.{}", stage, chunk);
}

/// By their tensors' names.
using NamedRoundings = std::multimap<std::string, TensorRounding>;

/// Those of these stages that have a Hessian.
NamedRoundings roundings_at_sites(const Plan& plan, std::span<const TensorRounding> roundings,
                                  const LlamaGraph& graph, Interval stages) {
  std::set<std::string_view> weights;
  for (std::size_t stage = stages.first; stage < stages.end; ++stage) {
    for (const InputSite& site : graph.stages()[stage].sites)
      weights.insert(site.weights.begin(), site.weights.end());
  }
  NamedRoundings found;
  for (const TensorRounding rounding : roundings) {
    const std::string& name = plan.tensors[rounding.tensor].source->name;
    if (weights.contains(name)) found.emplace(name, rounding);
  }
  return found;
}

NamedRoundings unsaved(NamedRoundings roundings, const WorkFolder& work) {
  std::erase_if(roundings, [&](const auto& entry) {
    return work.has(note_piece(entry.second)) && work.has(tensor_piece(entry.second));
  });
  return roundings;
}

Watched sites_of(const LlamaGraph& graph, const NamedRoundings& roundings) {
  std::vector<std::string> names;
  for (const auto& [name, rounding] : roundings) names.push_back(name);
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

void round_and_save(const SiteInputs& inputs, const Plan& plan, const NamedRoundings& tensors,
                    const Calibration& calibration) {
  std::vector<RoundingJob> jobs;
  std::vector<TensorRounding> roundings;
  for (const std::string& name : inputs.site().weights) {
    for (auto [entry, end] = tensors.equal_range(name); entry != end; ++entry) {
      const TensorRounding rounding = roundings.emplace_back(entry->second);
      jobs.push_back(
          {&plan.tensors[rounding.tensor], &codec_of(safe_type(rounding.dtype, inputs))});
    }
  }
  const auto save = [&](std::size_t i, const RoundedTensor& result) {
    calibration.work->save(tensor_piece(roundings[i]), result.bytes);
    calibration.work->save<RoundingNote>(
        note_piece(roundings[i]),
        {{inputs.coverage(jobs[i].tensor->source->name), inputs.largest_block_sum(),
          jobs[i].codec->dtype, result.quality}});
  };
  round_site(inputs, jobs, calibration.resources.rounders, calibration.model->context(), save);
}

void run_pass(const Plan& plan, const NamedRoundings& tensors, const LlamaGraph& graph,
              const Calibration& calibration) {
  visit_sites(calibration, graph, sites_of(graph, tensors), [&](const SiteInputs& inputs) {
    round_and_save(inputs, plan, tensors, calibration);
  });
}

void apply_note(const RoundingNote& note, PlannedTensor& tensor,
                std::vector<std::string>& warnings) {
  warn_of_quality(note.quality, tensor.source->name, warnings);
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

void warn_of_quality(FeedbackFactor::Quality quality, std::string_view tensor,
                     std::vector<std::string>& warnings) {
  using enum FeedbackFactor::Quality;
  if (quality == Full) return;
  warnings.push_back(fmt::format("the inputs of \"{}\" are nearly dependent, so {}", tensor,
                                 quality == Damped ? "its error feedback is damped more than usual"
                                                   : "it is rounded without error feedback"));
}

void announce_resuming(std::size_t done, std::size_t all, const Context& context) {
  if (done != 0)
    report_notice(context, fmt::format("resuming: {} of {} tensors are done", done, all));
}

Record RoundingSummary::fields(const Calibration& calibration, bool measured_costs) const {
  const TextChunks& text = calibration.text.chunks;
  Record record = {
      count_field("calibration_tokens", "calibration tokens", text.size() * text.front().size()),
      count_field("calibration_passes", "", measured_costs ? 2 : 1),
      count_field("resumed_tensors", "", resumed_tensors)};
  append(record, coverage.fields());
  return record;
}

void visit_sites(const Calibration& calibration, const LlamaGraph& graph, const Watched& watched,
                 const std::function<void(const SiteInputs&)>& visit) {
  const RunnableModel& model = *calibration.model;
  const WorkFolder& work = *calibration.work;
  const Interval stages = watched_range(watched);
  if (stages.end == 0) return;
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
      visit(*std::exchange(inputs, nullptr));
    }
    release_freed_memory();
  }
}

std::vector<TensorRounding> roundings_of(std::span<Plan* const> plans) {
  std::set<TensorRounding> roundings;
  for (const Plan* plan : plans) {
    for (std::size_t i = 0; i < plan->tensors.size(); ++i) {
      if (is_rounded(plan->tensors[i])) roundings.insert({i, plan->tensors[i].dtype});
    }
  }
  return {roundings.begin(), roundings.end()};
}

Workload workload_for(const Plan& plan, std::span<const TensorRounding> roundings) {
  Workload workload = {};
  std::set<std::string> names;
  for (const auto [tensor, dtype] : roundings) {
    const StoredTensor& source = *plan.tensors[tensor].source;
    names.insert(source.name);
    workload.rounded_bytes += codec_of(dtype).row_bytes(source.meta.numel());
  }
  workload.weights.assign(names.begin(), names.end());
  workload.types_per_weight = static_cast<double>(roundings.size()) /
                              static_cast<double>(std::max<std::size_t>(names.size(), 1));
  return workload;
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

void round_stages(const Plan& plan, std::span<const TensorRounding> roundings,
                  const Calibration& calibration, Interval stages) {
  const auto graph = trace_text(calibration, {0, calibration.text.chunks.size()});
  run_pass(plan, unsaved(roundings_at_sites(plan, roundings, *graph, stages), *calibration.work),
           *graph, calibration);
}

RoundingSummary round_tensors(std::span<Plan* const> plans, const Calibration& calibration,
                              const std::function<void(Interval)>& share_work) {
  const WorkFolder& work = *calibration.work;
  const auto graph = trace_text(calibration, {0, calibration.text.chunks.size()});
  const NamedRoundings all =
      roundings_at_sites(*plans.front(), roundings_of(plans), *graph, {0, graph->stages().size()});
  NamedRoundings left = unsaved(all, work);
  const std::size_t resumed = all.size() - left.size();
  announce_resuming(resumed, all.size(), calibration.model->context());
  if (!left.empty()) {
    share_work(watched_range(sites_of(*graph, left)));
    left = unsaved(left, work);
  }
  run_pass(*plans.front(), left, *graph, calibration);

  std::map<TensorRounding, RoundingNote> notes;
  std::set<std::size_t> covered;
  Coverage coverage;
  for (const auto& [name, rounding] : all) {
    notes[rounding] = work.require<RoundingNote>(note_piece(rounding)).front();
    if (covered.insert(rounding.tensor).second) coverage.add(notes[rounding].coverage);
  }
  for (Plan* plan : plans) {
    std::ranges::copy(calibration.text.warnings, std::back_inserter(plan->warnings));
    for (std::size_t i = 0; i < plan->tensors.size(); ++i) {
      PlannedTensor& tensor = plan->tensors[i];
      const auto note = notes.find({i, tensor.dtype});
      if (note == notes.end()) continue;
      tensor.encoded = work.path() / tensor_piece(note->first);
      apply_note(note->second, tensor, plan->warnings);
    }
    coverage.warn(plan->warnings);
    std::exchange(plan->lay_out_again, {})(*plan);
  }
  return {coverage, resumed};
}

}  // namespace bitlathe
