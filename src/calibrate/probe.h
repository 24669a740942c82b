// What one tensor's errors do to a language model's predictions.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "calibrate/model_pool.h"
#include "calibrate/text_source.h"
#include "diagnosis/outcomes.h"

namespace bitlathe {

class Probe {
 public:
  /// The more tensors there are to try, the less text each gets.
  static std::size_t tokens_for(std::size_t tensors, const LlamaModel& model);

  Probe(LlamaModel& model, const TextChunks& text, std::size_t tensors);

  /// The mean KL divergence with other bytes in place of one weight's. It may be NaN or infinite.
  double divergence(LlamaModel& copy, const std::string& weight, std::span<std::byte> bytes) const;

 private:
  std::span<const Token> tokens_;
  std::vector<float> logits_;
};

/// Gives each lossy outcome its divergence. `pool` runs the original model.
void measure_divergences(const ModelPool& pool, const TextChunks& text, std::span<Outcome> outcomes,
                         const Context& context);

}  // namespace bitlathe
