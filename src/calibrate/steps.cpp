#include "calibrate/steps.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>

#include "calibrate/divergence.h"
#include "calibrate/probe.h"
#include "calibrate/tensor_rounder.h"
#include "core/memory.h"
#include "core/parallel.h"
#include "files/io/output_file.h"
#include "report/fields.h"
#include "rounding/error_feedback.h"

namespace bitlathe {
namespace {

// Each tensor's sensitivity is measured once, with this type. Other types are taken to differ from
// it as their errors in the tensor's products do.
constexpr DType kProbeType = DType::Q4_0;

ActOrder order_for(std::span<const Codec* const> codecs) {
  std::vector<const BlockFormat*> formats;
  for (const Codec* codec : codecs) formats.push_back(codec->block_format);
  return act_order_for(formats);
}

std::vector<std::vector<InputSite*>> groups_within(std::span<InputSite* const> sites,
                                                   std::size_t bytes) {
  std::vector<std::vector<InputSite*>> groups;
  std::size_t room = 0;
  for (InputSite* site : sites) {
    if (groups.empty() || site->bytes() > room) {
      groups.emplace_back();
      room = bytes;
    }
    groups.back().push_back(site);
    room -= site->bytes();
  }
  return groups;
}

void drop_hessians(std::span<InputSite> sites) {
  for (InputSite& site : sites) site.hessians.clear();
  release_freed_memory();
}

using TensorJob = std::function<void(std::size_t tensor, TensorRounder& rounder, LlamaModel& copy)>;

/// Calls `job` on each of the plan's `tensors`, with the Hessian of its input at hand.
Passes with_hessians(std::string_view stage, const Plan& plan, std::span<const std::size_t> tensors,
                     const Runner& runner, Passes passes, const Context& context,
                     const TensorJob& job) {
  std::map<std::string, InputSite*> site_of;
  for (InputSite& site : passes.sites) {
    for (const std::string& weight : site.weights) site_of[weight] = &site;
  }
  std::map<InputSite*, std::vector<std::size_t>> tensors_of;
  for (const std::size_t i : tensors)
    tensors_of[site_of[plan.tensors[i].source->name]].push_back(i);

  std::mutex warning;
  const auto work_on = [&](const std::vector<InputSite*>& sites) {
    const auto work = [&](std::size_t i, std::size_t copy) {
      TensorRounder rounder(sites[i], context);
      for (const std::size_t tensor : tensors_of.at(sites[i]))
        job(tensor, rounder, runner.pool[copy]);
      using enum FeedbackFactor::Quality;
      if (rounder.quality() == Full) return;
      const std::scoped_lock lock(warning);
      passes.warnings.insert(
          fmt::format("the inputs of \"{}\" are nearly dependent, so {}", sites[i]->weights.front(),
                      rounder.quality() == Damped ? "its error feedback is damped more than usual"
                                                  : "it is rounded without error feedback"));
    };
    for_each_on_workers(context, stage, sites.size(), runner.pool.size(), work);
  };

  std::vector<InputSite*> at_hand;
  std::vector<InputSite*> missing;
  for (const auto& [site, unused] : tensors_of)
    (site == nullptr || !site->hessians.empty() ? at_hand : missing).push_back(site);
  work_on(at_hand);
  const auto groups = groups_within(missing, runner.hessian_bytes);
  for (std::size_t i = 0; i < groups.size(); ++i) {
    drop_hessians(passes.sites);
    const std::string name = groups.size() == 1
                                 ? "calibrating"
                                 : fmt::format("calibrating, pass {} of {}", i + 1, groups.size());
    gather_hessians(runner.pool, runner.text, groups[i], Hessian::Form::Full, name, context);
    ++passes.count;
    for (const InputSite* site : groups[i]) passes.coverage.add(*site);
    work_on(groups[i]);
  }
  return passes;
}

}  // namespace

std::pair<Costs, Passes> measure_costs(const Plan& plan, const Candidates& candidates,
                                       const Runner& runner, Passes passes, const WorkFolder& work,
                                       const Context& context) {
  const auto piece = [](std::size_t tensor) { return fmt::format("{}.costs", tensor); };
  std::vector<std::size_t> unmeasured;
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    if (!candidates[i].empty() && !work.has(piece(i))) unmeasured.push_back(i);
  }
  const Probe prober(runner.pool[0], runner.text, runner.pool[0].products().size());
  const auto measure = [&](std::size_t index, TensorRounder& rounder, LlamaModel& copy) {
    const PlannedTensor& tensor = plan.tensors[index];
    const Codec& stored = codec_of(tensor.source->meta.dtype());
    const Codec& probe = codec_of(kProbeType);
    std::vector<const Codec*> codecs = candidates[index];
    codecs.push_back(&probe);
    const ActOrder order = order_for(codecs);
    std::vector<double> costs = rounder.sample_losses(tensor, codecs, order);

    std::vector<std::byte> changed(tensor.source->meta.byte_size());
    rounder.round(tensor, probe, order, [&](std::size_t first, std::span<const std::byte> encoded) {
      std::vector<float> restored(encoded.size() / probe.block_bytes * probe.block_values);
      probe.decode(encoded.data(), restored);
      stored.encode({restored}, &changed[stored.row_bytes(first)]);
    });
    // What the probe did not reach, such as a rare expert, still counts for a little.
    const double divergence = 1e-7 + prober.divergence(copy, tensor.source->name, changed);
    const double per_loss =
        (std::isfinite(divergence) ? divergence : 1e3) / std::max(costs.back(), 1e-30);
    costs.pop_back();
    for (double& cost : costs) cost *= per_loss;
    work.save(piece(index), costs);
  };
  passes =
      with_hessians("measuring", plan, unmeasured, runner, std::move(passes), context, measure);

  Costs costs(candidates.size());
  for (std::size_t i = 0; i < costs.size(); ++i) {
    if (!candidates[i].empty()) costs[i] = work.load<double>(piece(i));
  }
  return {std::move(costs), std::move(passes)};
}

std::pair<Plan, Passes> round_tensors(Plan plan, const Runner& runner, Passes passes,
                                      const WorkFolder& work, const Context& context) {
  std::vector<std::size_t> unrounded;
  for (std::size_t i = 0; i < plan.tensors.size(); ++i) {
    PlannedTensor& tensor = plan.tensors[i];
    if (tensor.copied() || codec_of(tensor.dtype).block_format == nullptr) continue;
    const std::string piece = fmt::format("{}.{}", i, dtype_name(tensor.dtype));
    tensor.encoded = work.path() / piece;
    work.has(piece) ? void(++passes.resumed_tensors) : unrounded.push_back(i);
  }
  if (const std::size_t done = passes.resumed_tensors; done != 0) {
    report_notice(
        context, fmt::format("resuming: {} of {} tensors are done", done, done + unrounded.size()));
  }
  const auto round = [&](std::size_t index, TensorRounder& rounder, LlamaModel&) {
    const PlannedTensor& tensor = plan.tensors[index];
    const Codec* codec = &codec_of(tensor.dtype);
    OutputFile piece(tensor.encoded);
    rounder.round(tensor, *codec, order_for({&codec, 1}),
                  [&](std::size_t first, std::span<const std::byte> encoded) {
                    piece.write(codec->row_bytes(first), encoded);
                  });
    piece.commit();
  };
  passes = with_hessians("rounding", plan, unrounded, runner, std::move(passes), context, round);
  drop_hessians(passes.sites);
  plan.warnings.insert(plan.warnings.end(), runner.warnings.begin(), runner.warnings.end());
  passes.coverage.warn(plan.warnings);
  plan.warnings.insert(plan.warnings.end(), passes.warnings.begin(), passes.warnings.end());
  return {std::move(plan), std::move(passes)};
}

Record evaluate(const std::filesystem::path& quantized, Runner runner, const Passes& passes,
                std::span<Outcome> outcomes, const Context& context) {
  ModelPool& pool = runner.pool;
  if (!outcomes.empty()) measure_divergences(pool, runner.held_out, outcomes, context);
  const std::size_t pairs =
      pool.copies_within(runner.memory_limit - kProgramBytes, 3 * pool.bytes_per_copy());
  pool.resize(std::min(pairs, pool.size()));
  const ModelPool other(quantized, context, pool.size());
  Record record = {count_field("calibration_tokens", "calibration tokens",
                               runner.text.size() * pool[0].chunk_tokens()),
                   count_field("calibration_passes", "", passes.count),
                   count_field("resumed_tensors", "", passes.resumed_tensors)};
  append(record, passes.coverage.fields());
  append(record, compare_predictions(pool, other, runner.held_out, context));
  return record;
}

}  // namespace bitlathe
