#include <chrono>
#include <optional>

#include "bitlathe/commands.h"
#include "core/fail.h"
#include "core/parallel.h"
#include "core/text.h"
#include "models/open_model.h"
#include "pipeline/execute.h"
#include "pipeline/gguf_plan.h"
#include "pipeline/plan_report.h"

namespace bitlathe {
namespace {

Report quantize_to_gguf(const QuantizeFileOptions& options, const Context& context) {
  // What can be wrong with the command shows before a long download.
  const GgufRecipe recipe(options.scheme, options.overrides);
  std::optional<Imatrix> imatrix;
  if (!options.imatrix.empty()) imatrix = Imatrix::read(options.imatrix);
  std::optional<OutputFile> output;
  if (!options.dry_run) output.emplace(options.output);

  const GgufModel model = open_language_model(options.input, context);
  refuse_to_replace(model.files, options.output);
  refuse_to_replace({&options.imatrix, 1}, options.output);
  const Plan plan = plan_gguf(model, recipe, imatrix ? &*imatrix : nullptr);
  const std::size_t input_bytes = total_size(model.files);
  if (options.dry_run) return report_plan(options, plan, input_bytes, {});

  Report report = report_plan(options, plan, input_bytes, execute(plan, *output, context));
  throw_if_cancelled(context);
  output->commit();
  return report;
}

}  // namespace

Report quantize_file(const QuantizeFileOptions& options, const Context& context) {
  const auto start = std::chrono::steady_clock::now();
  if (lower_case(options.output.extension().string()) != ".gguf") {
    fail(ErrorCode::InvalidArgument,
         "the output's ending picks its format, and \"{}\" should end in .gguf",
         options.output.string());
  }
  Report report = quantize_to_gguf(options, context);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  report.summary.push_back({"seconds", "time", elapsed.count(), Unit::Seconds});
  return report;
}

}  // namespace bitlathe
