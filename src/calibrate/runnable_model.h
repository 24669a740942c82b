#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "calibrate/text_source.h"
#include "runtimes/llama_model.h"

namespace bitlathe {

/// A language model that llama.cpp knows the header of, and whose weights are read when they are
/// needed: from a GGUF file, or straight from a checkpoint.
class RunnableModel {
 public:
  /// `model` must outlive this.
  RunnableModel(const GgufModel& model, const std::string& device, const Context& context);

  /// The same model with other values in the tensors of these names, which have the same types and
  /// shapes, and must outlive it.
  [[nodiscard]] RunnableModel with(std::span<const StoredTensor> changed) const;

  /// As it was before any such change.
  [[nodiscard]] const GgufModel& stored() const { return stored_; }
  [[nodiscard]] const LlamaModel& llama() const { return *llama_; }
  [[nodiscard]] const std::string& device() const { return device_; }
  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] const StoredTensor& tensor(const std::string& name) const;

  /// The recipe's if it is not 0, and otherwise 512 or the model's own limit.
  [[nodiscard]] std::size_t chunk_tokens(const CalibrationRecipe& recipe) const;
  /// Gives logits for the last `outputs` tokens of each chunk, or for as many as fit in a gigabyte.
  [[nodiscard]] std::unique_ptr<LlamaGraph> trace(std::span<const std::vector<Token>> chunks,
                                                  std::size_t outputs) const;

  [[nodiscard]] StageWeights load(const LlamaGraph& graph, std::size_t stage) const;
  /// The same weights, but for the one that has the name of `changed`, which must outlive them.
  [[nodiscard]] StageWeights replace(const LlamaGraph& graph, StageWeights weights,
                                     const StoredTensor& changed) const;
  [[nodiscard]] std::size_t weight_bytes(const Stage& stage) const;

  /// Up to `most`, with the threads shared among them. One for each thread is much faster than
  /// several threads in one, but a GPU gets only one.
  [[nodiscard]] std::vector<std::unique_ptr<LlamaWorker>> make_workers(std::size_t most) const;

 private:
  [[nodiscard]] std::shared_ptr<const LlamaWeight> load(const LlamaGraph& graph,
                                                        const StoredTensor& tensor) const;

  const GgufModel& stored_;
  std::string device_;
  const Context& context_;
  std::shared_ptr<const LlamaModel> llama_;
  std::map<std::string_view, const StoredTensor*> tensors_;
};

/// A last stage's state.
inline std::span<const float> as_floats(const State& state) {
  return {reinterpret_cast<const float*>(state.data()), state.size() / sizeof(float)};
}

}  // namespace bitlathe
