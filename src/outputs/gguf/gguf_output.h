#pragma once

#include "outputs/gguf/size_plan.h"
#include "outputs/planned_files.h"

namespace bitlathe {

/// Language models for llama.cpp, one for each rung. commands/driver.h says what each step is for.
class GgufOutput {
 public:
  explicit GgufOutput(const Recipe& recipe);

  struct Opened {
    LanguageModel model;
    std::vector<std::filesystem::path> files;
  };
  struct Draft {
    std::shared_ptr<const GgufJob> job;
    /// For each rung. With one, its plan is the smallest until calibration has chosen the types.
    std::vector<std::optional<SizeTarget>> targets;
    PlannedFiles planned;
  };

  [[nodiscard]] Opened open(const Context& context) const;
  [[nodiscard]] Draft plan(Opened opened) const;
  [[nodiscard]] PlannedFiles calibrate(Draft draft, const Context& context) const;
  /// What `calibrate` has a cluster's machines do.
  void calibrate_part(const Draft& draft, std::string_view part, const Context& context) const;

 private:
  [[nodiscard]] std::shared_ptr<const GgufJob> job_for(GgufModel model) const;
  void run_calibration(Draft& draft, const Context& context) const;

  const Recipe& recipe_;
  std::shared_ptr<const Imatrix> imatrix_;
};

}  // namespace bitlathe
