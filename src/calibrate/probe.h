// What one tensor's errors do to a language model's predictions, at a cost linear in its depth.
//
// A short text goes through the model a layer at a time. For each changed tensor, a stream branches
// off from it, and goes on beside it. At the end, each stream's logits give a KL divergence. Too
// many streams would take too long, so neighbours that have been through a layer or more are
// merged: their errors are added, and they share the final figure as the sizes of those errors do.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "calibrate/layer_runner.h"
#include "diagnosis/outcomes.h"

namespace bitlathe {

class Probes {
 public:
  static constexpr std::size_t kMostTokens = 256;
  /// Streams that go on from one layer to the next.
  static constexpr std::size_t kMostStreams = 16;

  /// It runs on the start of `text`.
  Probes(const RunnableModel& model, std::span<const Token> text);

  [[nodiscard]] const LlamaGraph& graph() const { return *graph_; }
  /// The memory that this stage takes: `fixed`, and `each` for every worker, beside the weights.
  struct Needs {
    std::size_t fixed;
    std::size_t each;
  };
  [[nodiscard]] Needs needs(std::size_t stage) const;

  /// A tensor with other values, in the same type and under the same name.
  struct Change {
    std::size_t id;
    StoredTensor tensor;
  };
  /// Runs the next stage, with each change to it in turn.
  void advance(const StageWeights& weights, std::span<const Change> changes, std::size_t workers);

  /// After the last stage: the mean KL divergence that each change adds. It may be infinite.
  [[nodiscard]] const std::map<std::size_t, double>& divergences() const { return divergences_; }

 private:
  struct Stream {
    State state;
    /// Each change's share of its error.
    std::map<std::size_t, double> shares;
  };

  void merge_streams(std::size_t fresh);
  /// Squared, with each channel and token taken relative to its usual size.
  [[nodiscard]] double error_of(const Stream& stream) const;

  const RunnableModel& model_;
  std::unique_ptr<LlamaGraph> graph_;
  std::size_t stage_ = 0;
  State original_;
  /// The oldest first.
  std::vector<Stream> streams_;
  std::map<std::size_t, double> divergences_;
};

/// Gives each lossy outcome its divergence.
void measure_divergences(const RunnableModel& original, const TextChunks& text,
                         std::span<Outcome> outcomes, std::size_t memory_limit);

}  // namespace bitlathe
