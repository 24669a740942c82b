#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <span>

#include "calibrate/runnable_model.h"
#include "files/io/stash.h"

namespace bitlathe {

/// What one step of the work may use.
struct Resources {
  /// For running the model, and for rounding experts.
  std::size_t runners = 1;
  std::size_t rounders = 1;
  /// Where the states between layers go, and the inputs of experts. Empty for memory.
  std::filesystem::path state_folder = {};
  std::filesystem::path row_folder = {};
};

/// Takes every run of a graph through the model, a stage at a time, and keeps their states between.
class LayerRunner {
 public:
  LayerRunner(const RunnableModel& model, const LlamaGraph& graph, std::size_t runs,
              const Resources& resources, const StageHooks* hooks = nullptr);

  [[nodiscard]] const RunnableModel& model() const { return model_; }
  [[nodiscard]] const LlamaGraph& graph() const { return graph_; }
  [[nodiscard]] std::size_t runs() const { return runs_; }
  [[nodiscard]] const Resources& resources() const { return resources_; }

  /// The one that is to be run next.
  [[nodiscard]] std::size_t stage() const { return stage_; }
  [[nodiscard]] bool at_last_stage() const { return stage_ + 1 == graph_.stages().size(); }
  /// What that stage starts from.
  [[nodiscard]] State state(std::size_t run) const;
  /// Goes on from states that were made elsewhere.
  void skip_to(std::size_t stage, const std::function<State(std::size_t run)>& state_of);

  /// Is given what each watched site saw, run by run.
  using Observer = std::function<void(std::span<const SiteRows> seen)>;
  /// The last stage is run only as far as it is watched.
  void advance(const StageWeights& weights, Kernels kernels,
               std::span<const std::size_t> watched = {}, const Observer& observer = {});

  /// For all the runs' states.
  static std::size_t bytes_for(const LlamaGraph& graph, std::size_t runs);

 private:
  const RunnableModel& model_;
  const LlamaGraph& graph_;
  std::size_t runs_;
  Resources resources_;
  const StageHooks* hooks_;
  std::size_t slot_bytes_;
  Stash states_;
  std::size_t stage_ = 0;
};

}  // namespace bitlathe
