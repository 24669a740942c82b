// A copy of the graph that llama.cpp built, with the inputs of each run, cut into stages.
#pragma once

#include <array>
#include <cstddef>
#include <map>
#include <memory>
#include <vector>

#include "runtimes/llama_model.h"
#include "runtimes/llama_module/device.h"

namespace bitlathe {

struct TracedTensor {
  enum class Kind {
    /// The result of an operation, or a view.
    Computed,
    /// Rows of a table, chosen by an input. sources are the table and that input.
    Lookup,
    /// Set for each run: tokens, positions, masks.
    Input,
    Weight,
    /// Starts as zeros, and is written to: a cache of keys, values or recurrent state.
    Blank,
    /// A cache that outlasts the run.
    Kept,
  };
  static constexpr std::size_t kNone = SIZE_MAX;

  Kind kind;
  /// Its pointers are not to be followed.
  ggml_tensor tensor;
  std::array<std::size_t, GGML_MAX_SRC> sources;
  /// The tensor that owns its memory: itself, unless it is a view or works in place.
  std::size_t owner;
  ggml_tensor* kept = nullptr;
};

using SharedBytes = std::shared_ptr<const std::vector<std::byte>>;
/// By tensor. Runs share the inputs that are equal.
using RunInputs = std::map<std::size_t, SharedBytes>;

/// Where a stage lies among the tensors.
struct Cut {
  std::size_t begin;
  std::size_t end;
  /// The tensors that it hands on, each with its offset in the state.
  std::map<std::size_t, std::size_t> carried = {};
  /// A product for each of its sites.
  std::vector<std::size_t> products = {};
};

struct LoadedWeight final : LlamaWeight, DeviceTensor {
  using DeviceTensor::DeviceTensor;
};

class TracedGraph final : public LlamaGraph {
 public:
  /// `tensors` are in the order of computation.
  TracedGraph(std::vector<TracedTensor> tensors, std::vector<RunInputs> runs, std::size_t logits,
              int (*layer_of)(std::string_view), ggml_backend_dev_t device);

  [[nodiscard]] const std::vector<Stage>& stages() const override { return stages_; }
  [[nodiscard]] std::shared_ptr<const LlamaWeight> load(
      const std::string& weight, int gguf_type,
      const std::function<void(std::span<std::byte>)>& fill) const override;

  [[nodiscard]] const TracedTensor& operator[](std::size_t index) const { return tensors_[index]; }
  [[nodiscard]] const Cut& cut(std::size_t stage) const { return cuts_[stage]; }
  [[nodiscard]] const RunInputs& inputs(std::size_t run) const { return runs_[run]; }
  /// Whether it multiplies rows of floats by a weight.
  [[nodiscard]] bool is_product(std::size_t index) const;

 private:
  void describe_weights(Cut& cut, Stage& stage);

  std::vector<TracedTensor> tensors_;
  std::vector<RunInputs> runs_;
  ggml_backend_dev_t device_;
  std::vector<Cut> cuts_;
  std::vector<Stage> stages_;
  std::map<std::string, std::size_t> weights_;
  std::map<std::string, std::size_t> first_products_;
};

}  // namespace bitlathe
