#include "outputs/gguf/gguf_output.h"

#include <fmt/format.h>

#include "bitlathe/version.h"
#include "calibrate/parts.h"
#include "core/checksum.h"
#include "files/io/input_file.h"
#include "report/fields.h"

namespace bitlathe {
namespace {

/// Of all that a piece of saved work depends on, but for the tensor and type in its name.
std::uint64_t work_fingerprint(std::uint64_t model, const TextSource& source,
                               const CalibrationRecipe& recipe, const Candidates& candidates) {
  std::string print =
      fmt::format("{} {} {} {}", version(), model, source.fingerprint(), recipe.chunk_tokens);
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
  Plan& plan = planned.files.front().plan;
  const CalibrationRecipe& wanted = *recipe_.calibration;
  const TextSource source(wanted.data, wanted.tokens != 0 ? wanted.tokens : kDefaultTokens,
                          wanted.chunk_tokens);
  const std::uint64_t model_sum = model_checksum(*model, context);
  // A dry run must leave the output's folder, and any work of an interrupted run there, alone.
  planned.work = std::make_shared<WorkFolder>(
      recipe_.output,
      work_fingerprint(model_sum, source, *recipe_.calibration,
                       target ? target->candidates() : Candidates()),
      recipe_.dry_run ? WorkFolder::Use::Throwaway : WorkFolder::Use::Own);
  const Workload workload = {
      rounded_names(plan), target ? std::min(target->bytes(), planned.input_bytes) : plan.file_size,
      target.has_value(), recipe_.locates_loss};
  try {
    const auto calibration = std::make_shared<const Calibration>(
        start_calibration(*model, *recipe_.calibration, &source, workload, planned.work, context));
    if (target) plan = target->choose(measure_costs(plan, target->candidates(), *calibration));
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
          recipe_.output, context);
}

}  // namespace bitlathe
