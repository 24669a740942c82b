#include "outputs/gguf/gguf_output.h"

#include <fmt/format.h>

#include <algorithm>

#include "calibrate/parts.h"
#include "calibrate/smoothing_pass.h"
#include "core/text.h"
#include "files/io/disk_space.h"
#include "files/io/input_file.h"
#include "models/pruning.h"
#include "report/fields.h"

namespace bitlathe {
namespace {

/// For open_work.
std::string work_settings(const Recipe& recipe, const Candidates& candidates) {
  std::string settings = fmt::to_string(recipe.smooths);
  for (const std::vector<const Codec*>& codecs : candidates) {
    for (const Codec* codec : codecs) settings += dtype_name(codec->dtype);
    settings += ' ';
  }
  return settings;
}

std::vector<Plan*> plans_of_rungs(GgufOutput::Draft& draft) {
  std::vector<Plan*> plans(draft.targets.size());
  for (std::size_t i = 0; i < plans.size(); ++i) plans[i] = &draft.planned.files[i].plan;
  return plans;
}

/// With so few levels, a column that grows coarsens its group more than its inputs gain.
void warn_if_too_coarse_to_smooth(Plan& plan) {
  constexpr double kLeastBits = 3;
  std::size_t coarse = 0;
  std::size_t all = 0;
  for (const PlannedTensor& tensor : plan.tensors) {
    all += tensor.source->meta.numel();
    if (codec_of(tensor.dtype).bits_per_value() < kLeastBits) coarse += tensor.source->meta.numel();
  }
  if (2 * coarse <= all) return;
  plan.warnings.push_back(
      fmt::format("most weights have under {} bits, where --smooth adds more loss than it removes; "
                  "leave it out",
                  kLeastBits));
}

/// From here on, the rungs' plans may point into `smoothed`.
void keep_smoothed(const std::shared_ptr<const SmoothedTensors>& smoothed,
                   GgufOutput::Draft& draft) {
  if (!smoothed) return;
  draft.planned.keep_alive(smoothed);
  draft.planned.fields = {
      count_field("smoothed_channels", "channels smoothed", smoothed->scaled_channels)};
  for (Plan* plan : plans_of_rungs(draft)) *plan = smoothed_plan(std::move(*plan), smoothed.get());
}

/// Null if nothing is left of it.
std::shared_ptr<const Imatrix> read_imatrix(const Recipe& recipe) {
  if (recipe.imatrix.empty()) return nullptr;
  auto imatrix = std::make_shared<Imatrix>(Imatrix::read(recipe.imatrix));
  if (!recipe.llama_quantize) return imatrix;
  const LlamaQuantizeRecipe& stock = *recipe.llama_quantize;
  imatrix->keep_entries([&](const std::string& name) {
    const auto is_in_name = [&](const std::string& part) { return contains(name, part); };
    return stock.included_weights.empty() ? std::ranges::none_of(stock.excluded_weights, is_in_name)
                                          : std::ranges::any_of(stock.included_weights, is_in_name);
  });
  // Those of dropped layers stay, because the metadata counts them.
  imatrix->rename_entries([&](const std::string& name) {
    return name_after_pruning(name, stock.pruned_layers).value_or("pruned." + name);
  });
  return imatrix->is_empty() ? nullptr : imatrix;
}

std::size_t expected_bytes(const GgufOutput::Draft& draft, std::size_t file) {
  if (file >= draft.targets.size() || !draft.targets[file])
    return draft.planned.files[file].plan.file_size();
  return std::min(draft.targets[file]->bytes(), draft.planned.input_bytes);
}

Workload workload_of(GgufOutput::Draft& draft) {
  const Recipe& recipe = draft.job->recipe;
  const std::vector<Plan*> plans = plans_of_rungs(draft);
  Workload workload = workload_for(*plans.front(), roundings_of(plans));
  workload.files = plans.size();
  workload.locates_loss = recipe.locates_loss;
  workload.smooths = recipe.smooths;
  for (std::size_t i = 0; i < plans.size(); ++i) {
    workload.output_bytes += expected_bytes(draft, i);
    if (!draft.targets[i]) continue;
    workload.measures_costs = true;
    workload.rounded_bytes +=
        expected_bytes(draft, i) - std::min(expected_bytes(draft, i), plans[i]->file_size());
  }
  return workload;
}

void require_room(GgufOutput::Draft& draft) {
  const Recipe& recipe = draft.job->recipe;
  std::vector<DiskNeed> needs(draft.planned.files.size());
  for (std::size_t i = 0; i < needs.size(); ++i)
    needs[i] = {draft.planned.files[i].path, expected_bytes(draft, i)};
  if (recipe.calibration) {
    const std::size_t rounded = workload_of(draft).rounded_bytes;
    needs.push_back(
        {recipe.output, rounded - std::min(rounded, WorkFolder::bytes_kept_for(recipe.output))});
  }
  require_disk_space(needs);
}

/// The names of parts are known only from the plans.
void check_parts(const GgufOutput::Draft& draft) {
  for (const PlannedFile& file : draft.planned.files) {
    for (const std::filesystem::path& path : file.paths()) {
      refuse_to_replace(draft.job->model.files, path);
    }
  }
}

}  // namespace

GgufOutput::GgufOutput(const Recipe& recipe) : recipe_(recipe) {
  check_gguf_overrides(recipe.overrides);
  imatrix_ = read_imatrix(recipe);
}

GgufOutput::Opened GgufOutput::open(const Context& context) const {
  LanguageModel model =
      open_language_model(recipe_.input, {recipe_.adapters, !recipe_.projector.empty()}, context);
  std::vector<std::filesystem::path> files = model.text.files;
  return {std::move(model), std::move(files)};
}

std::shared_ptr<const GgufJob> GgufOutput::job_for(GgufModel model) const {
  std::vector<GgufEntry> last_entries;
  if (const auto& stock = recipe_.llama_quantize) {
    last_entries.assign(stock->metadata.entries().begin(), stock->metadata.entries().end());
    std::ranges::move(prune_layers(model, stock->pruned_layers), std::back_inserter(last_entries));
  }
  if (imatrix_ && is_marked_smoothed(model.metadata)) {
    model.warnings.emplace_back(
        "the model has been smoothed, so the imatrix fits only if it was made from this very file");
  }
  const GgufRoles roles(model);
  std::vector<LosslessTypes> lossless(model.tensors.size());
  for (std::size_t i = 0; i < lossless.size(); ++i) {
    if (is_quantizable(model.tensors[i], roles)) lossless[i] = lossless_types(model.tensors[i]);
  }
  if (recipe_.smooths) {
    mark_smoothed(model);
    if (!std::ranges::all_of(lossless, &LosslessTypes::empty)) {
      model.warnings.emplace_back(
          "the weights were trained on levels that a type could keep exactly, and --smooth moves "
          "them off those; leave it out to lose less");
    }
    std::ranges::fill(lossless, LosslessTypes());
  }
  return std::make_shared<const GgufJob>(
      GgufJob{recipe_, std::move(model), imatrix_, std::move(lossless), std::move(last_entries)});
}

GgufOutput::Draft GgufOutput::plan(Opened opened) const {
  const std::shared_ptr<const GgufJob> job = job_for(std::move(opened.model.text));
  Draft draft = {job, {}, {{}, job, total_size(opened.files)}};
  std::vector<PlannedFile>& files = draft.planned.files;
  for (const Rung& rung : recipe_.rungs) {
    std::optional<SizeTarget>& target = draft.targets.emplace_back();
    if (!rung.size.empty()) target.emplace(rung.size, *job);
    files.push_back(
        {.path = rung.output,
         .plan = target ? target->smallest() : plan_gguf(*job, gguf_preset(rung.scheme)),
         .is_numbered = recipe_.llama_quantize && recipe_.llama_quantize->keeps_split});
  }
  if (opened.model.projector) {
    const auto projector = std::make_shared<const GgufModel>(std::move(*opened.model.projector));
    draft.planned.keep_alive(projector);
    files.push_back({recipe_.projector, plan_gguf_copy(*projector)});
    files.back().plan.scheme = "projector";
    files.back().plan.warnings = projector->warnings;
  }
  return draft;
}

PlannedFiles GgufOutput::calibrate(Draft draft, const Context& context) const {
  const GgufModel& model = draft.job->model;
  if (!recipe_.dry_run) require_room(draft);
  if (recipe_.smooths && imatrix_ && !recipe_.dry_run) {
    const auto squares = [&](const StoredTensor& weight) { return imatrix_->for_tensor(weight); };
    keep_smoothed(
        std::make_shared<SmoothedTensors>(model, choose_smoothing(model, squares, context)), draft);
  }
  // A preset's plan needs no measurements, so its dry run makes none.
  if (recipe_.calibration && (!recipe_.dry_run || workload_of(draft).measures_costs)) {
    try {
      run_calibration(draft, context);
    } catch (const Error& error) {
      if (draft.planned.work) draft.planned.work->rethrow(error);
      throw;
    }
  }
  check_parts(draft);
  for (Plan* plan : plans_of_rungs(draft)) {
    warn_of_large_parts(recipe_.part_bytes, *plan);
    if (recipe_.smooths) warn_if_too_coarse_to_smooth(*plan);
  }
  return std::move(draft.planned);
}

void GgufOutput::run_calibration(Draft& draft, const Context& context) const {
  const GgufModel& model = draft.job->model;
  const std::vector<Plan*> plans = plans_of_rungs(draft);
  // Sizes come last.
  const std::optional<SizeTarget>& any_target = draft.targets.back();
  const CalibrationRecipe& wanted = *recipe_.calibration;
  const TextSource source(wanted);
  const std::uint64_t model_sum = model_checksum(model, context);
  draft.planned.work =
      open_work(recipe_.output, model_sum, source, wanted,
                work_settings(recipe_, any_target ? any_target->candidates() : Candidates()),
                recipe_.dry_run);
  const auto calibration = std::make_shared<const Calibration>(
      start_calibration(model, wanted, &source, workload_of(draft), draft.planned.work, context));
  if (any_target) {
    const Costs costs = measure_costs(smoothed_plan(*plans.back(), calibration->smoothed.get()),
                                      any_target->candidates(), *calibration);
    for (std::size_t i = 0; i < plans.size(); ++i) {
      if (draft.targets[i]) *plans[i] = draft.targets[i]->choose(costs);
    }
  }
  keep_smoothed(calibration->smoothed, draft);
  if (recipe_.dry_run) return;

  const RoundingSummary rounding = round_tensors(plans, *calibration, [&](Interval stages) {
    if (recipe_.cluster.workers != 0)
      share_rounding(roundings_of(plans), *calibration, stages, model_sum, recipe_.cluster);
  });
  draft.planned.evaluate =
      evaluator_for(calibration, rounding.fields(*calibration, any_target.has_value()));
}

void GgufOutput::calibrate_part(const Draft& draft, std::string_view part,
                                const Context& context) const {
  do_part(part, draft.job->model, draft.planned.files.front().plan, *recipe_.calibration,
          recipe_.smooths, recipe_.output, context);
}

}  // namespace bitlathe
