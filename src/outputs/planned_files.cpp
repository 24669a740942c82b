#include "outputs/planned_files.h"

#include "core/fail.h"
#include "diagnosis/plan_report.h"
#include "engine/execute.h"
#include "files/tensor_file/tensor_file.h"
#include "report/fields.h"

namespace bitlathe {

void WrittenFiles::commit() {
  for (OutputFile& file : files) file.commit();
  if (folder) folder->commit();
  if (work) work->discard();
}

std::unique_ptr<OutputFolder> open_output_folder(const Recipe& recipe) {
  using enum OutputFolder::Existing;
  return std::make_unique<OutputFolder>(recipe.output, recipe.replaces_folder ? Replace : Refuse);
}

WrittenFiles execute(const PlannedFiles& planned, const Recipe& recipe, const Context& context) {
  WrittenFiles written{planned.work};
  if (recipe.dry_run) return written;
  if (planned.in_folder) written.folder = open_output_folder(recipe);
  for (const PlannedFile& file : planned.files) {
    OutputFile& output =
        written.files.emplace_back(written.folder ? written.folder->path() / file.path : file.path);
    try {
      written.measures.push_back(execute(file.plan, output, context));
    } catch (const Error& error) {
      if (error.code() == ErrorCode::NonFinite)
        fail(error.code(), "{}{}", error.what(), planned.non_finite_cure);
      if (planned.work) planned.work->rethrow(error);
      throw;
    }
    if (file.finish) file.finish(output);
  }
  return written;
}

Report report_on(const PlannedFiles& planned, const WrittenFiles& written, const Recipe& recipe,
                 const Context& context) {
  const Plan& plan = planned.files.front().plan;
  std::optional<std::span<const ErrorMeasures>> measures;
  if (!recipe.dry_run) measures = written.measures.front();
  Report report = report_plan(recipe.input, recipe.output, plan, planned.input_bytes, measures);
  append(report.summary, planned.fields);
  for (const PlannedFile& other : std::span(planned.files).subspan(1)) {
    std::ranges::copy(other.plan.warnings, std::back_inserter(report.warnings));
    if (report.tables.back().key != "other_files")
      report.tables.push_back({"other_files", "Other files", {}});
    report.tables.back().rows.push_back(
        {text_field("output", "file", other.path.string()),
         text_field("scheme", "scheme", other.plan.scheme),
         bytes_field("output_bytes", "size", other.plan.file_size)});
  }
  if (!measures) return report;

  const std::filesystem::path& file = written.files.front().temporary_path();
  std::vector<Outcome> outcomes;
  if (recipe.locates_loss) {
    // A checkpoint's packed tensors cannot be read back.
    outcomes = outcomes_of(
        plan, *measures, planned.in_folder ? TensorFile().tensors : read_tensor_file(file).tensors);
  }
  if (planned.evaluate) {
    report.summary.push_back(
        text_field("calibration", "calibrated on", recipe.calibration->data.front()));
    const bool has_several = recipe.calibration->data.size() > 1;
    Table& sources = report.tables.emplace_back("calibrations", has_several ? "Calibrated on" : "");
    for (const std::string& name : recipe.calibration->data)
      sources.rows.push_back({text_field("data", "text", name)});
    append(report.summary, planned.evaluate(file, outcomes));
  }
  if (recipe.locates_loss)
    diagnose(outcomes, recipe.size.empty() ? Advice::Overrides : Advice::Size, context, report);
  return report;
}

}  // namespace bitlathe
