#include "outputs/gguf/gguf_output.h"

#include <optional>

#include "calibrate/calibrated_run.h"
#include "core/fail.h"
#include "core/parallel.h"
#include "diagnosis/plan_report.h"
#include "diagnosis/tables.h"
#include "engine/execute.h"
#include "models/open_model.h"
#include "outputs/gguf/gguf_plan.h"
#include "report/fields.h"

namespace bitlathe {
namespace {

bool is_calibrated(const QuantizeFileOptions& options) {
  return !options.calibration.empty() || !options.size.empty();
}

void check_combination(const QuantizeFileOptions& options) {
  const auto refuse = [](bool clash, std::string_view message) {
    if (clash) fail(ErrorCode::InvalidArgument, "{}", message);
  };
  refuse(!options.size.empty() && !options.scheme.empty(),
         "--size chooses the types itself; give it or --scheme, not both");
  refuse(
      is_calibrated(options) && !options.imatrix.empty(),
      "--calibration and --size measure all that an imatrix holds, and more; leave out --imatrix");
  refuse(!is_calibrated(options) && options.tokens != 0,
         "--tokens counts tokens of calibration text; give --calibration too");
  if (!options.size.empty()) SizeTarget::check_syntax(options.size);
  memory_limit(options.max_memory);
}

}  // namespace

Report quantize_to_gguf(const QuantizeFileOptions& options, const Context& context) {
  // What can be wrong with the command shows before a long download.
  check_combination(options);
  GgufRecipe recipe(options.scheme, options.overrides);
  recipe.calibrated = is_calibrated(options);
  std::optional<Imatrix> imatrix;
  if (!options.imatrix.empty()) imatrix = Imatrix::read(options.imatrix);
  std::optional<OutputFile> output;
  if (!options.dry_run) output.emplace(options.output);

  const GgufModel model = open_language_model(options.input, context);
  refuse_to_replace(model.files, options.output);
  refuse_to_replace(std::vector<std::filesystem::path>{options.imatrix, options.calibration},
                    options.output);
  const std::size_t input_bytes = total_size(model.files);
  std::optional<SizeTarget> target;
  if (!options.size.empty()) target.emplace(options.size, model, recipe);
  Plan plan = target ? target->smallest() : plan_gguf(model, recipe, imatrix ? &*imatrix : nullptr);

  // A preset's plan needs no measurements, so its dry run makes none.
  std::optional<CalibratedRun> run;
  if (target || (recipe.calibrated && !options.dry_run)) {
    require_finite(model.tensors, context);
    run.emplace(options, model, plan, target ? &*target : nullptr, context);
  }
  if (target) plan = target->choose(run->measure_costs(*target));
  if (run && !options.dry_run) run->round(plan);

  const auto measures = output ? execute(plan, *output, context) : std::vector<ErrorMeasures>();
  Report report = report_plan(options, plan, input_bytes, measures);
  if (output) {
    std::vector<Outcome> outcomes;
    if (!options.report.empty())
      outcomes = outcomes_of(plan, measures, read_gguf(output->temporary_path()).tensors);
    if (run) append(report.summary, run->evaluate(output->temporary_path(), outcomes));
    if (!options.report.empty()) diagnose(outcomes, context, report);
    // An override would take its bytes from tensors that need them more.
    if (target) withdraw_suggestions(report);
    throw_if_cancelled(context);
    output->commit();
  }
  if (run) run->finish();
  return report;
}

}  // namespace bitlathe
