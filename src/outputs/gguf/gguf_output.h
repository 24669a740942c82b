#pragma once

#include "models/open_model.h"
#include "outputs/gguf/size_plan.h"
#include "outputs/planned_files.h"

namespace bitlathe {

/// A language model for llama.cpp. commands/driver.h says what each step is for.
class GgufOutput {
 public:
  explicit GgufOutput(const Recipe& recipe);

  struct Opened {
    LanguageModel model;
    std::vector<std::filesystem::path> files;
  };
  /// With --size, its plan is the smallest possible until calibration has chosen the types.
  struct Draft {
    std::shared_ptr<const GgufModel> model;
    std::optional<SizeTarget> target;
    PlannedFiles planned;
  };

  [[nodiscard]] Opened open(const Context& context) const;
  [[nodiscard]] Draft plan(Opened opened) const;
  [[nodiscard]] PlannedFiles calibrate(Draft draft, const Context& context) const;
  /// What `calibrate` has a cluster's machines do.
  void calibrate_part(Draft draft, std::string_view part, const Context& context) const;

 private:
  const Recipe& recipe_;
  GgufRecipe types_;
  std::optional<Imatrix> imatrix_;
};

}  // namespace bitlathe
