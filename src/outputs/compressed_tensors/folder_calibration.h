// Calibration for a folder. The model runs in llama.cpp, and what that shows is carried back to the
// checkpoint's tensors.
#pragma once

#include <map>

#include "models/checkpoint_trace.h"
#include "outputs/compressed_tensors/folder_plan.h"
#include "outputs/planned_files.h"

namespace bitlathe {

/// Adds a k_scale and a v_scale to each attention, with values that calibration replaces.
void add_cache_scales(FolderJob& job);

class FolderCalibration {
 public:
  /// Smooths the job's tensors and chooses its schemes, if the recipe asks for that.
  FolderCalibration(FolderJob& job, PlannedFiles& planned, const Context& context);

  /// Gives the largest input of each tensor.
  std::map<std::size_t, float> round(Plan& plan);

 private:
  void set_cache_scales();

  FolderJob& job_;
  PlannedFiles& planned_;
  std::shared_ptr<const CheckpointTrace> trace_;
  std::shared_ptr<const Calibration> calibration_;
};

}  // namespace bitlathe
