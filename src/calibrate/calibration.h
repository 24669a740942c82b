// A language model made ready for calibration, and the steps that are then taken with it.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "calibrate/budget.h"
#include "calibrate/work_folder.h"
#include "models/smoothing.h"

namespace bitlathe {

/// What a run is to do, for sharing out memory and for the estimate.
struct Workload {
  /// The tensors that may be rounded with error feedback.
  std::vector<std::string> weights;
  /// The types that each is rounded to, on average, and the bytes of all those.
  double types_per_weight = 1;
  std::size_t rounded_bytes = 0;
  std::size_t files = 1;
  std::size_t output_bytes = 0;
  bool measures_costs = false;
  bool locates_loss = false;
  bool smooths = false;
  /// Sets to 0 the exponents of any channels that the output cannot scale.
  std::function<void(SmoothingExponents&)> limit_smoothing = {};
};

struct Calibration {
  std::unique_ptr<const RunnableModel> model;
  std::shared_ptr<WorkFolder> work;
  std::size_t memory_limit;
  Resources resources = {};
  ChunkedText text = {};
  /// With smoothing, these are the tensors that `model` runs.
  std::shared_ptr<const SmoothedTensors> smoothed = {};
};

/// Of the header and of every tensor's bytes, which must be finite.
std::uint64_t model_checksum(const GgufModel& model, const Context& context);

/// Where a run keeps its pieces. They are valid only for this model (by its checksum), text and
/// release, and for `settings`, which is whatever else the output knows that they depend on.
std::shared_ptr<WorkFolder> open_work(const std::filesystem::path& output, std::uint64_t model,
                                      const TextSource& source, const CalibrationRecipe& recipe,
                                      std::string_view settings, bool is_dry_run);

/// Says what the work will need, before any of it is done. Without a `source`, the text is that
/// which share_text has put in the work folder.
Calibration start_calibration(const GgufModel& model, const CalibrationRecipe& recipe,
                              const TextSource* source, const Workload& workload,
                              std::shared_ptr<WorkFolder> work, const Context& context);

void share_text(const Calibration& calibration);

/// The sites that any of `weights` is at.
Watched sites_of(const LlamaGraph& graph, std::span<const std::string> weights);

/// The chunks whose Hessians serve for measuring costs: a quarter, and never the last, which is
/// probed.
std::size_t measuring_chunks(std::size_t chunks);

/// Compares each finished file with the model, on text that calibration did not see, and gives its
/// figures after `fields`. Any outcomes get their divergences.
using Evaluator =
    std::function<std::vector<Record>(std::span<const GgufModel>, std::span<Outcome>)>;
Evaluator evaluator_for(std::shared_ptr<const Calibration> calibration, Record fields);

}  // namespace bitlathe
