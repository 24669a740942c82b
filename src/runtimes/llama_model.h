// A language model as llama.cpp would run it, one stage at a time.
//
// llama.cpp is shown only the model's header. It lays out the graph of operations that it would
// compute, and that graph is traced, and cut between the layers. ggml then computes one stage at a
// time, with weights that the caller loads. So no model file is needed, and memory does not grow
// with depth. Whatever crosses a cut is the state, be it the residual stream alone or more.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "bitlathe/context.h"
#include "files/gguf/gguf.h"
#include "rounding/blas.h"
#include "runtimes/llama_vocabulary.h"

namespace bitlathe {

/// An input, and the weights that multiply it.
struct InputSite {
  std::vector<std::string> weights;
  std::size_t columns;
  /// Experts, or other stacked matrices, each with inputs of its own.
  std::size_t matrices;
  /// In one run: the input's rows, and how often a row meets a matrix.
  std::size_t rows;
  std::size_t meetings;
  /// Whether the matrices are experts that choose among the same rows.
  bool shares_rows;
};

/// What a site saw in one run.
struct SiteRows {
  std::vector<float> values;
  /// The rows that each matrix met.
  std::vector<std::vector<std::uint32_t>> rows_of;
};

/// What one stage hands to the next. That of the last stage is the logits, as floats.
using State = std::vector<std::byte>;

/// The embedding, one layer, or the output layer.
struct Stage {
  /// To be loaded.
  std::vector<std::string> weights;
  /// Weights that tokens are looked up in. Only those rows are read.
  std::vector<std::string> tables;
  /// In the order of computation. A weight is at the first site that has it, and no other.
  std::vector<InputSite> sites;

  /// An F32 tensor within a state. `first` counts floats.
  struct Floats {
    std::size_t first;
    std::size_t rows;
    std::size_t columns;
  };
  /// Of the state that it hands on.
  std::size_t state_bytes = 0;
  std::vector<Floats> floats;
  /// About what a worker needs for it, beside the weights and what is watched.
  std::size_t work_bytes = 0;
};

/// A weight in the device's memory.
class LlamaWeight {
 public:
  virtual ~LlamaWeight() = default;
};

struct StageWeights {
  std::map<std::string, std::shared_ptr<const LlamaWeight>> loaded;
  /// In the types that the model has them in.
  std::map<std::string, const StoredTensor*> tables;
};

/// The operations of one or more runs, which differ only in their tokens.
class LlamaGraph {
 public:
  virtual ~LlamaGraph() = default;
  [[nodiscard]] virtual const std::vector<Stage>& stages() const = 0;

  /// `fill` writes the weight's bytes. A weight at a site may be loaded in any type.
  [[nodiscard]] virtual std::shared_ptr<const LlamaWeight> load(
      const std::string& weight, int gguf_type,
      const std::function<void(std::span<std::byte>)>& fill) const = 0;
};

enum class Kernels {
  /// What llama.cpp's users run, with activations rounded to suit each weight's type.
  Stock,
  /// On the CPU, float weights are multiplied by BLAS instead, which is faster and rounds nothing.
  Fast,
};

/// What a run does beyond llama.cpp's own operations. Several threads may call each function, and
/// none may throw.
struct StageHooks {
  using Rounder = std::function<void(std::span<float> rows, std::size_t columns)>;
  /// By weight: changes what it multiplies.
  std::map<std::string, Rounder> input_rounders = {};
  /// Is shown what attention stores, in a cache named "cache_k_l3" or "cache_v_l3".
  std::function<void(std::string_view cache, std::span<const float> values)> see_cached = {};
};

struct StageJob {
  const LlamaGraph& graph;
  std::size_t stage;
  const StageWeights& weights;
  Kernels kernels;
  /// Indices into the stage's sites.
  std::span<const std::size_t> watched = {};
  /// If not, the stage is computed only as far as the last watched site.
  bool wants_state = true;
  const StageHooks* hooks = nullptr;
};

struct StageResult {
  State state;
  /// For each watched site.
  std::vector<SiteRows> seen;
};

/// Computes on the model's device. One thread at a time may use it.
class LlamaWorker {
 public:
  virtual ~LlamaWorker() = default;
  /// `state` is what the stage before gave for this run.
  virtual StageResult run(const StageJob& job, std::size_t run, const State& state) = 0;
  /// Adds x x' for each x of `rows` [count, columns] to the lower triangle of `sums`.
  virtual void add_products(blas::View<const float> rows, std::size_t count, std::size_t columns,
                            blas::View<float> sums) = 0;
};

/// It must outlive what it makes.
class LlamaModel {
 public:
  struct Options {
    /// "auto" or empty, "cpu", a name that ggml gives a device, or "rpc:HOST:PORT".
    std::string device;
    /// The layer that a weight belongs to, or -1.
    int (*layer_of)(std::string_view weight);
  };

  /// Throws ErrorCode::Unsupported if llama.cpp is missing, or is not the release built for.
  static std::unique_ptr<LlamaModel> load(const GgufModel& model, const Options& options,
                                          const Context& context);
  virtual ~LlamaModel() = default;

  [[nodiscard]] virtual const LlamaVocabulary& vocabulary() const = 0;
  /// The context that it was trained for, in tokens.
  [[nodiscard]] virtual std::size_t longest_text() const = 0;
  /// "CPU", or ggml's name for another.
  [[nodiscard]] virtual std::string device_name() const = 0;
  [[nodiscard]] virtual bool is_on_cpu() const = 0;
  [[nodiscard]] virtual std::size_t free_device_bytes() const = 0;
  [[nodiscard]] virtual std::unique_ptr<LlamaWorker> make_worker(int threads) const = 0;

  /// A run for each of the chunks, which are equally long. It gives logits for the last `outputs`
  /// tokens. Tracing takes as much memory as those logits, for a moment.
  [[nodiscard]] virtual std::unique_ptr<LlamaGraph> trace(
      std::span<const std::vector<Token>> chunks, std::size_t outputs) const = 0;

  /// Is given the next token of each sequence, and traces the one run that gives their logits. Each
  /// graph must be computed before the next, as they share caches.
  using Stepper = std::function<std::unique_ptr<LlamaGraph>(std::span<const Token> tokens)>;
  [[nodiscard]] virtual Stepper start_sequences(std::size_t count, std::size_t length) const = 0;
  /// What those caches take for each sequence.
  [[nodiscard]] virtual std::size_t cache_bytes(std::size_t length) const = 0;
};

}  // namespace bitlathe
