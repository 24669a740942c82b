// How differently two models predict the next token.
#pragma once

#include <cstddef>
#include <span>

#include "bitlathe/report.h"
#include "calibrate/layer_runner.h"

namespace bitlathe {

bool is_packed_checkpoint(const GgufModel& model);

/// The KL divergence, in nats, of the second logits' softmax from the first's.
double kl_divergence(std::span<const float> original, std::span<const float> other);

/// The tokens at the end of a chunk whose logits are wanted.
inline std::size_t scored_outputs(std::size_t chunk_tokens) {
  return chunk_tokens - chunk_tokens / 2;
}

/// Runs the models on each chunk with the kernels that llama.cpp's users run, and scores its second
/// half, as llama-perplexity does. The original's layers run once for all the others. With
/// `splits`, each pair runs again with no activation rounded, which tells how much of the loss is
/// in the weights. Packed checkpoints run in float, with activations rounded as their config says.
std::vector<Record> compare_predictions(const RunnableModel& original,
                                        std::span<const GgufModel> others, const TextChunks& text,
                                        const Resources& resources, bool splits);

}  // namespace bitlathe
