// Has llama.cpp prepare a batch, copies its graph and inputs, and keeps it from computing anything.
#pragma once

#include <llama-cpp.h>

#include <cstddef>
#include <exception>
#include <map>
#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "runtimes/llama_module/traced_graph.h"

namespace bitlathe {

/// Where a token stands.
struct BatchEntry {
  Token token;
  std::size_t position;
  std::size_t sequence;
  bool wants_logits;
};

struct Trace {
  std::vector<TracedTensor> tensors;
  RunInputs inputs;
  std::size_t logits = TracedTensor::kNone;
};

class Tracer {
 public:
  struct Size {
    std::size_t sequences;
    std::size_t length;
    std::size_t batch_tokens;
    std::size_t outputs;
  };

  /// `model` was loaded without its weights.
  Tracer(llama_model* model, const Size& size);
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;

  [[nodiscard]] std::size_t cache_bytes() const;
  /// Gives the caches memory there, so that one batch can follow on from another.
  void keep_caches(ggml_backend_dev_t device);
  /// The next batch starts its sequences anew.
  void forget();
  Trace trace(std::span<const BatchEntry> batch);

 private:
  void on_node(ggml_tensor* node) noexcept;
  std::size_t index_of(const ggml_tensor* tensor);
  [[nodiscard]] TracedTensor::Kind kind_of(const TracedTensor& traced,
                                           const ggml_tensor* tensor) const;

  llama_context_ptr context_;
  std::int64_t vocabulary_size_;
  std::map<const ggml_tensor*, std::unique_ptr<DeviceTensor>> caches_;

  // During one trace.
  Trace trace_;
  std::unordered_map<const ggml_tensor*, std::size_t> indices_;
  std::vector<ggml_tensor*> silenced_;
  std::exception_ptr failure_;
};

}  // namespace bitlathe
