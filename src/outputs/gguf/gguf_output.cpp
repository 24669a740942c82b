#include "outputs/gguf/gguf_output.h"

#include <fmt/format.h>

#include "bitlathe/version.h"
#include "calibrate/parts.h"
#include "calibrate/smoothing_pass.h"
#include "core/checksum.h"
#include "files/io/input_file.h"
#include "report/fields.h"

namespace bitlathe {
namespace {

/// Of all that a piece of saved work depends on, but for the tensor and type in its name.
std::uint64_t work_fingerprint(std::uint64_t model, const TextSource& source, const Recipe& recipe,
                               const Candidates& candidates) {
  std::string print = fmt::format("{} {} {} {} {}", version(), model, source.fingerprint(),
                                  recipe.calibration->chunk_tokens, recipe.smooths);
  for (const std::vector<const Codec*>& codecs : candidates) {
    for (const Codec* codec : codecs) print += dtype_name(codec->dtype);
    print += ' ';
  }
  return checksum(std::as_bytes(std::span(print)));
}

Record calibration_fields(const Calibration& calibration, const RoundedPlan& rounded,
                          bool measured_costs) {
  const TextChunks& text = calibration.text.chunks;
  Record record = {
      count_field("calibration_tokens", "calibration tokens", text.size() * text.front().size()),
      count_field("calibration_passes", "", measured_costs ? 2 : 1),
      count_field("resumed_tensors", "", rounded.resumed_tensors)};
  append(record, rounded.coverage.fields());
  return record;
}

/// From here on, the first file's plan may point into `smoothed`.
void keep_smoothed(const std::shared_ptr<const SmoothedTensors>& smoothed, PlannedFiles& planned) {
  if (!smoothed) return;
  planned.sources =
      std::make_shared<std::pair<std::shared_ptr<const void>, std::shared_ptr<const void>>>(
          planned.sources, smoothed);
  planned.fields = {
      count_field("smoothed_channels", "channels smoothed", smoothed->scaled_channels)};
  Plan& plan = planned.files.front().plan;
  plan = smoothed_plan(std::move(plan), smoothed.get());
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
  if (imatrix_ && is_marked_smoothed(opened.model.text.metadata)) {
    opened.model.text.warnings.emplace_back(
        "the model has been smoothed, so the imatrix fits only if it was made from this very file");
  }
  if (recipe_.smooths) mark_smoothed(opened.model.text);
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
  if (recipe_.smooths && imatrix_ && !recipe_.dry_run) {
    const auto squares = [&](const StoredTensor& weight) { return imatrix_->for_tensor(weight); };
    keep_smoothed(
        std::make_shared<SmoothedTensors>(*model, choose_smoothing(*model, squares, context)),
        planned);
  }
  // A preset's plan needs no measurements, so its dry run makes none.
  if (!recipe_.calibration || (recipe_.dry_run && !target)) return std::move(planned);
  Plan& plan = planned.files.front().plan;
  const CalibrationRecipe& wanted = *recipe_.calibration;
  const TextSource source(wanted.data, wanted.tokens != 0 ? wanted.tokens : kDefaultTokens,
                          wanted.chunk_tokens, wanted.adds_own_text);
  const std::uint64_t model_sum = model_checksum(*model, context);
  // A dry run must leave the output's folder, and any work of an interrupted run there, alone.
  planned.work = std::make_shared<WorkFolder>(
      recipe_.output,
      work_fingerprint(model_sum, source, recipe_, target ? target->candidates() : Candidates()),
      recipe_.dry_run ? WorkFolder::Use::Throwaway : WorkFolder::Use::Own);
  const Workload workload = {
      rounded_names(plan), target ? std::min(target->bytes(), planned.input_bytes) : plan.file_size,
      target.has_value(), recipe_.locates_loss, recipe_.smooths};
  try {
    const auto calibration = std::make_shared<const Calibration>(
        start_calibration(*model, *recipe_.calibration, &source, workload, planned.work, context));
    if (target) {
      const Plan measured = smoothed_plan(plan, calibration->smoothed.get());
      plan = target->choose(measure_costs(measured, target->candidates(), *calibration));
    }
    keep_smoothed(calibration->smoothed, planned);
    if (recipe_.dry_run) return std::move(planned);

    RoundedPlan rounded = round_tensors(plan, *calibration, [&](Interval stages) {
      if (recipe_.cluster.workers != 0)
        share_rounding(plan, *calibration, stages, model_sum, recipe_.cluster);
    });
    planned.evaluate = [calibration,
                        fields = calibration_fields(*calibration, rounded, target.has_value())](
                           const std::filesystem::path& file, std::span<Outcome> outcomes) {
      Record record = fields;
      append(record, evaluate(file, *calibration, outcomes));
      return record;
    };
    plan = std::move(rounded.plan);
  } catch (const Error& error) {
    planned.work->rethrow(error);
  }
  return std::move(planned);
}

void GgufOutput::calibrate_part(Draft draft, std::string_view part, const Context& context) const {
  do_part(part, *draft.model, std::move(draft.planned.files.front().plan), *recipe_.calibration,
          recipe_.smooths, recipe_.output, context);
}

}  // namespace bitlathe
