// --size for a folder: the widths and groups that lose least within a number of bytes.
#pragma once

#include "calibrate/calibration.h"
#include "models/checkpoint_trace.h"
#include "outputs/compressed_tensors/folder_plan.h"

namespace bitlathe {

/// Of the files that hold the weights, with the units' schemes as they stand.
std::size_t folder_bytes(const FolderJob& job);

/// The same, or the most that they may take once they are fitted to a size.
std::size_t expected_folder_bytes(const FolderJob& job);

/// Changes the schemes of the free units, which are at their smallest.
void fit_folder_to_size(FolderJob& job, const CheckpointTrace& trace,
                        const Calibration& calibration);

}  // namespace bitlathe
