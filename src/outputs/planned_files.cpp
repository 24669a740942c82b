#include "outputs/planned_files.h"

#include <array>

#include "core/fail.h"
#include "diagnosis/plan_report.h"
#include "engine/execute.h"
#include "files/tensor_file/tensor_file.h"
#include "models/checkpoint.h"
#include "report/fields.h"
#include "report/several_files.h"

namespace bitlathe {
namespace {

std::vector<GgufModel> read_back(const WrittenFiles& written, std::size_t count) {
  if (written.folder) return {read_checkpoint(written.folder->path()).text};
  std::vector<GgufModel> models;
  for (std::size_t i = 0; i < count; ++i) {
    std::vector<std::filesystem::path> paths;
    for (const OutputFile& part : written.files[i]) paths.push_back(part.temporary_path());
    models.push_back(read_gguf_parts(paths));
  }
  return models;
}

std::vector<Outcome> first_outcomes(const PlannedFiles& planned, const WrittenFiles& written,
                                    OutputKind kind) {
  // A checkpoint's codes have no scales attached, so they are not read back.
  std::vector<StoredTensor> tensors;
  if (kind == ToGguf) tensors = read_back(written, 1).front().tensors;
  if (kind == ToTensorFile)
    tensors = read_tensor_file(written.files.front().front().temporary_path()).tensors;
  return outcomes_of(planned.files.front().plan, written.measures.front(), tensors);
}

void list_other_files(std::span<const PlannedFile> files, Report& report) {
  if (files.empty()) return;
  Table& table = report.tables.emplace_back("other_files", "Other files");
  for (const PlannedFile& file : files) {
    std::ranges::copy(file.plan.warnings, std::back_inserter(report.warnings));
    table.rows.push_back({text_field("output", "file", file.path.string()),
                          text_field("scheme", "scheme", file.plan.scheme),
                          bytes_field("output_bytes", "size", file.plan.file_size())});
  }
}

void list_texts(std::span<const std::string> texts, Report& report) {
  Table& table =
      report.tables.emplace_back("calibrations", texts.size() > 1 ? "Calibrated on" : "");
  for (const std::string& name : texts) table.rows.push_back({text_field("data", "text", name)});
}

}  // namespace

std::vector<std::filesystem::path> PlannedFile::paths() const {
  std::vector<std::filesystem::path> all(plan.parts.size(), path);
  for (std::size_t i = 0; i < all.size() && (is_numbered || all.size() > 1); ++i)
    all[i] = path == kSafetensorsName ? safetensors_shard_path(i, all.size())
                                      : gguf_part_path(path, i, all.size());
  return all;
}

void PlannedFiles::keep_alive(std::shared_ptr<const void> source) {
  sources = std::make_shared<std::array<std::shared_ptr<const void>, 2>>(
      std::array{sources, std::move(source)});
}

void WrittenFiles::commit() {
  for (std::deque<OutputFile>& parts : files) {
    std::optional<CommitLock> lock;
    if (parts.size() > 1) lock.emplace(parts.front().temporary_path());
    for (OutputFile& part : parts) part.commit();
  }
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
  std::vector<PlanAndFiles> outputs;
  for (const PlannedFile& file : planned.files) {
    std::deque<OutputFile>& parts = written.files.emplace_back();
    outputs.push_back({&file.plan, {}});
    for (const std::filesystem::path& path : file.paths()) {
      outputs.back().files.push_back(
          &parts.emplace_back(written.folder ? written.folder->path() / path : path));
    }
  }
  try {
    written.measures = execute(outputs, context);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::NonFinite)
      fail(error.code(), "{}{}", error.what(), planned.non_finite_cure);
    if (planned.work) planned.work->rethrow(error);
    throw;
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (planned.files[i].finish) planned.files[i].finish(written.files[i].front());
  }
  // Within the folder, which is still out of sight, so that it can be read back whole.
  if (written.folder) {
    for (OutputFile& part : written.files.front()) part.commit();
    written.files.clear();
  }
  return written;
}

Report report_on(const PlannedFiles& planned, const WrittenFiles& written, const Recipe& recipe,
                 const Context& context) {
  std::vector<Report> reports(std::max<std::size_t>(recipe.rungs.size(), 1));
  for (std::size_t i = 0; i < reports.size(); ++i) {
    const PlannedFile& file = planned.files[i];
    std::optional<std::span<const ErrorMeasures>> measures;
    if (!recipe.dry_run) measures = written.measures[i];
    reports[i] = report_plan(recipe.input, planned.in_folder ? recipe.output : file.paths().front(),
                             file.plan, planned.input_bytes, measures);
    if (recipe.part_bytes != 0 || file.is_numbered)
      reports[i].summary.push_back(count_field("parts", "parts", file.plan.parts.size()));
    append(reports[i].summary, planned.fields);
  }
  std::vector<Outcome> outcomes;
  if (recipe.locates_loss) outcomes = first_outcomes(planned, written, recipe.kind);
  if (planned.evaluate) {
    const auto figures = planned.evaluate(read_back(written, reports.size()), outcomes);
    for (std::size_t i = 0; i < reports.size(); ++i) {
      reports[i].summary.push_back(
          text_field("calibration", "calibrated on", recipe.calibration->data.front()));
      append(reports[i].summary, figures[i]);
    }
  }

  Report report = recipe.is_ladder ? merge_reports(reports) : std::move(reports.front());
  list_other_files(std::span(planned.files).subspan(reports.size()), report);
  if (planned.evaluate) list_texts(recipe.calibration->data, report);
  const bool has_size = !(recipe.rungs.empty() ? recipe.size : recipe.rungs.front().size).empty();
  if (recipe.locates_loss)
    diagnose(outcomes, has_size ? Advice::Size : Advice::Overrides, context, report);
  return report;
}

}  // namespace bitlathe
