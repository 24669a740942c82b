#pragma once

#include "files/tensor_file/tensor_file.h"
#include "outputs/planned_files.h"

namespace bitlathe {

/// A compressed-tensors folder. commands/driver.h says what each step is for.
class CheckpointOutput {
 public:
  explicit CheckpointOutput(const Recipe& recipe);

  [[nodiscard]] TensorFile open(const Context& context) const;
  [[nodiscard]] PlannedFiles plan(TensorFile opened) const;

 private:
  const Recipe& recipe_;
  std::string scheme_;
};

}  // namespace bitlathe
