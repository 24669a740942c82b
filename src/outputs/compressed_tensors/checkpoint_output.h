#pragma once

#include "outputs/compressed_tensors/folder_plan.h"
#include "outputs/planned_files.h"

namespace bitlathe {

/// A compressed-tensors folder. commands/driver.h says what each step is for.
class CheckpointOutput {
 public:
  explicit CheckpointOutput(const Recipe& recipe);

  [[nodiscard]] TensorFile open(const Context& context) const;
  [[nodiscard]] std::shared_ptr<FolderJob> plan(TensorFile opened) const;
  [[nodiscard]] PlannedFiles calibrate(const std::shared_ptr<FolderJob>& job,
                                       const Context& context) const;

 private:
  const Recipe& recipe_;
  FolderScheme scheme_;
};

}  // namespace bitlathe
