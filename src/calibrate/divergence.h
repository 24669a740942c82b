// How differently two models predict the next token.
#pragma once

#include <cstddef>
#include <span>

#include "bitlathe/report.h"
#include "calibrate/model_pool.h"
#include "calibrate/text_source.h"

namespace bitlathe {

/// The KL divergence, in nats, of the second logits' softmax from the first's.
double kl_divergence(std::span<const float> original, std::span<const float> other);

/// Runs both models on each chunk, and scores its second half, as llama-perplexity does. The pools
/// must be equally large.
Record compare_predictions(const ModelPool& original, const ModelPool& quantized,
                           const TextChunks& text, const Context& context);

}  // namespace bitlathe
