// What the outputs that are streams of tensors have in common. Each only plans; from there on they
// are executed and reported alike.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "calibrate/calibration.h"
#include "diagnosis/outcomes.h"
#include "engine/plan.h"
#include "files/gguf/gguf.h"
#include "files/io/output_file.h"
#include "files/io/output_folder.h"
#include "outputs/recipe.h"

namespace bitlathe {

struct PlannedFile {
  /// Within the output, if that is a folder.
  std::filesystem::path path;
  Plan plan;
  /// Adds what the container needs besides the header and the tensors.
  std::function<void(OutputFile&)> finish = {};
  /// Its name has a part's number even if there is only one.
  bool is_numbered = false;

  /// One for each of the plan's parts.
  [[nodiscard]] std::vector<std::filesystem::path> paths() const;
};

struct PlannedFiles {
  /// The report is about the first, or about one for each of the recipe's rungs. It lists the
  /// others.
  std::vector<PlannedFile> files;
  /// What the plans point into.
  std::shared_ptr<const void> sources;
  std::size_t input_bytes;
  bool in_folder = false;
  /// Added to the error for NaN or infinity.
  std::string_view non_finite_cure = {};
  /// For the report's summary.
  Record fields = {};

  // Only after calibration.
  std::shared_ptr<WorkFolder> work = {};
  /// Only a single rung has outcomes.
  Evaluator evaluate = {};

  /// Adds to `sources`.
  void keep_alive(std::shared_ptr<const void> source);
};

/// Complete, but not yet in place. After a dry run it is empty.
struct WrittenFiles {
  std::shared_ptr<WorkFolder> work = {};
  std::unique_ptr<OutputFolder> folder = {};
  /// The parts of each planned file.
  std::deque<std::deque<OutputFile>> files = {};
  /// What each tensor of each file lost.
  std::vector<std::vector<ErrorMeasures>> measures = {};

  void commit();
};

std::unique_ptr<OutputFolder> open_output_folder(const Recipe& recipe);

WrittenFiles execute(const PlannedFiles& planned, const Recipe& recipe, const Context& context);
Report report_on(const PlannedFiles& planned, const WrittenFiles& written, const Recipe& recipe,
                 const Context& context);

}  // namespace bitlathe
