// How a memory limit is shared out, and what the work will cost. Neither changes a result.
#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "calibrate/probe.h"
#include "calibrate/site_inputs.h"

namespace bitlathe {

/// For each stage, the sites whose inputs are gathered.
using Watched = std::vector<std::vector<std::size_t>>;

/// The memory that a job takes at each of its moments, in bytes.
class Budget {
 public:
  explicit Budget(const RunnableModel& model);

  /// Every run of the graph goes through the model, and the watched sites are gathered. With full
  /// Hessians, their weights are rounded too. Any `probes` go along.
  void add_pass(const LlamaGraph& graph, std::size_t runs, const Watched& watched,
                Hessian::Form form, const Probes* probes = nullptr);
  void add_probes(const Probes& probes);
  /// With a model that is no larger. `splits` is as for compare_predictions.
  void add_comparison(const LlamaGraph& graph, std::size_t runs, bool splits);
  /// Of one sequence. More are written at once if there is room.
  void add_writing();

  /// Threads get memory first, then states, then the inputs of experts. What gets none goes to
  /// `folder`. Throws if the limit is too low even so.
  [[nodiscard]] Resources share_out(std::size_t limit, const std::filesystem::path& folder) const;
  [[nodiscard]] std::size_t peak(const Resources& resources) const;
  [[nodiscard]] std::size_t disk(const Resources& resources) const;
  /// What the program holds throughout.
  [[nodiscard]] std::size_t base() const { return base_; }
  [[nodiscard]] std::size_t left_of(std::size_t limit) const {
    return limit - std::min(limit, base_);
  }

 private:
  struct Moment {
    std::size_t fixed;
    std::size_t per_runner = 0;
    std::size_t per_rounder = 0;
    std::size_t states = 0;
    std::size_t rows = 0;
    /// Beyond this many, runners or rounders have nothing to do.
    std::size_t most_workers = SIZE_MAX;
  };

  const RunnableModel& model_;
  std::size_t base_;
  std::vector<Moment> moments_;
};

/// The floating-point operations of one run, in its products with weights.
double run_operations(const RunnableModel& model, const LlamaGraph& graph);
/// About how long all the threads take for so many operations, and to round so many weights.
double estimate_seconds(double operations, double rounded_weights, const Context& context);

}  // namespace bitlathe
