// A language model made ready for calibration: loaded, with the memory shared out and its text cut.
#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "calibrate/input_sites.h"
#include "calibrate/work_folder.h"
#include "files/stored/stored_tensor.h"

namespace bitlathe {

TextSource read_text_source(const CalibrationRecipe& recipe, std::span<const StoredTensor> tensors);

/// Everything that a piece of saved work depends on, but for the tensor and type in its name.
std::string work_fingerprint(std::span<const std::filesystem::path> files,
                             const TextSource& source);

/// What a run is to do, for sharing out memory and for the estimate.
struct Workload {
  std::span<const StoredTensor> tensors;
  std::size_t memory_limit;
  std::size_t disk_bytes;
  /// Each of these runs the model once more for every tensor.
  bool measures_costs;
  bool locates_loss;
};

struct Runner {
  ModelPool pool;
  /// Without their Hessians.
  std::vector<InputSite> sites;
  std::size_t memory_limit;
  /// What is left for the Hessians of one pass.
  std::size_t hessian_bytes = 0;
  TextChunks text = {};
  TextChunks held_out = {};
  std::vector<std::string> warnings = {};
};

/// Says what the work will need, before any of it is done.
Runner start_runner(const std::filesystem::path& runnable, const TextSource& source,
                    const Workload& workload, const WorkFolder& work, const Context& context);

}  // namespace bitlathe
