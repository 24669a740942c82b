#include "outputs/gguf/gguf_output.h"

#include <fmt/format.h>

#include <random>

#include "calibrate/steps.h"
#include "engine/execute.h"
#include "outputs/gguf/runnable_file.h"

namespace bitlathe {
namespace {

/// A dry run must leave the output's folder, and any work of an interrupted run there, alone.
std::filesystem::path work_place(const Recipe& recipe) {
  if (!recipe.dry_run) return recipe.output;
  return std::filesystem::temp_directory_path() / fmt::format("{:x}", std::random_device()());
}

}  // namespace

GgufOutput::GgufOutput(const Recipe& recipe)
    : recipe_(recipe), types_(recipe.scheme, recipe.overrides) {
  types_.calibrated = recipe.calibration.has_value();
  if (!recipe.size.empty()) SizeTarget::check_syntax(recipe.size);
  if (!recipe.imatrix.empty()) imatrix_ = Imatrix::read(recipe.imatrix);
}

GgufOutput::Opened GgufOutput::open(const Context& context) const {
  LanguageModel model =
      open_language_model(recipe_.input, {recipe_.adapters, !recipe_.projector.empty()}, context);
  std::vector<std::filesystem::path> files = model.text.files;
  return {std::move(model), std::move(files)};
}

GgufOutput::Draft GgufOutput::plan(Opened opened) const {
  const auto whole = std::make_shared<const LanguageModel>(std::move(opened.model));
  const std::shared_ptr<const GgufModel> model(whole, &whole->text);
  std::optional<SizeTarget> target;
  if (!recipe_.size.empty()) target.emplace(recipe_.size, *model, types_);
  Plan plan =
      target ? target->smallest() : plan_gguf(*model, types_, imatrix_ ? &*imatrix_ : nullptr);
  PlannedFiles planned = {{{recipe_.output, std::move(plan)}}, whole, total_size(opened.files)};
  if (whole->projector) {
    planned.files.push_back({recipe_.projector, plan_gguf_copy(*whole->projector)});
    planned.files.back().plan.scheme = "projector";
    planned.files.back().plan.warnings = whole->projector->warnings;
  }
  return {model, std::move(target), std::move(planned)};
}

PlannedFiles GgufOutput::calibrate(Draft draft, const Context& context) const {
  auto& [model, target, planned] = draft;
  // A preset's plan needs no measurements, so its dry run makes none.
  if (!recipe_.calibration || (recipe_.dry_run && !target)) return std::move(planned);
  require_finite(model->tensors, context);
  Plan& plan = planned.files.front().plan;
  const TextSource source = read_text_source(*recipe_.calibration, model->tensors);
  planned.work =
      std::make_shared<WorkFolder>(work_place(recipe_), work_fingerprint(model->files, source));
  WorkFolder& work = *planned.work;
  if (recipe_.dry_run) work.discard();

  const auto runnable = std::make_shared<RunnableFile>(*model, work.path(), context);
  // The rounded tensors are on disk twice, for a while.
  const std::size_t disk_bytes =
      2 * (target ? std::min(target->bytes(), planned.input_bytes) : plan.file_size) +
      (runnable->is_temporary() ? planned.input_bytes : 0);
  const Workload workload = {model->tensors, recipe_.calibration->memory_limit, disk_bytes,
                             target.has_value(), recipe_.locates_loss};
  const auto runner =
      std::make_shared<Runner>(start_runner(runnable->path(), source, workload, work, context));

  Passes passes{runner->sites};
  if (target) {
    Costs costs;
    std::tie(costs, passes) =
        measure_costs(plan, target->candidates(), *runner, std::move(passes), work, context);
    plan = target->choose(costs);
  }
  if (recipe_.dry_run) return std::move(planned);
  std::tie(plan, passes) =
      round_tensors(std::move(plan), *runner, std::move(passes), work, context);
  planned.evaluate = [runnable, runner, passes, &context](const std::filesystem::path& file,
                                                          std::span<Outcome> outcomes) {
    return evaluate(file, std::move(*runner), passes, outcomes, context);
  };
  return std::move(planned);
}

}  // namespace bitlathe
