#include "calibrate/probe.h"

#include <algorithm>
#include <cmath>

#include "calibrate/divergence.h"
#include "codecs/codec.h"
#include "core/parallel.h"
#include "engine/strips.h"
#include "files/stored/decoded.h"

namespace bitlathe {
namespace {

constexpr std::size_t kAllTokens = 24'576;
constexpr std::size_t kLeastTokens = 128;

/// The quantized values, in the type of the original.
std::vector<std::byte> restored_bytes(const Outcome& outcome) {
  const Codec& stored = codec_of(outcome.original.meta.dtype());
  const StoredTensor values = as_f32(*outcome.written);
  Strips strips;
  strips.add(values);
  std::vector<std::byte> bytes(outcome.original.meta.byte_size());
  std::vector<float> buffer;
  for (std::size_t i = 0; i < strips.size(); ++i)
    stored.encode({read_strip(values, strips[i], buffer)},
                  &bytes[stored.row_bytes(strips[i].first)]);
  return bytes;
}

}  // namespace

std::size_t Probe::tokens_for(std::size_t tensors, const LlamaModel& model) {
  return std::min(std::max(kAllTokens / std::max<std::size_t>(tensors, 1), kLeastTokens),
                  model.chunk_tokens());
}

Probe::Probe(LlamaModel& model, const TextChunks& text, std::size_t tensors)
    : tokens_(std::span(text[text.size() / 2]).first(tokens_for(tensors, model))) {
  const std::span<const float> logits = model.logits(tokens_, 0);
  logits_.assign(logits.begin(), logits.end());
}

double Probe::divergence(LlamaModel& copy, const std::string& weight,
                         std::span<std::byte> bytes) const {
  const std::span<const float> logits = copy.logits_with(weight, bytes, tokens_);
  double sum = 0;
  for (std::size_t at = 0, size = copy.vocabulary_size(); at < logits.size(); at += size)
    sum += kl_divergence(std::span(logits_).subspan(at, size), logits.subspan(at, size));
  return sum / static_cast<double>(tokens_.size());
}

void measure_divergences(const ModelPool& pool, const TextChunks& text, std::span<Outcome> outcomes,
                         const Context& context) {
  std::vector<Outcome*> lossy;
  for (Outcome& outcome : outcomes) {
    if (!outcome.is_lossy()) continue;
    // Encoding a quantized original again would add a loss of its own.
    if (codec_of(outcome.original.meta.dtype()).kind != CodecKind::Float) return;
    lossy.push_back(&outcome);
  }
  const Probe probe(pool[0], text, lossy.size());
  for_each_on_workers(context, "locating the loss", lossy.size(), pool.size(),
                      [&](std::size_t i, std::size_t copy) {
                        std::vector<std::byte> bytes = restored_bytes(*lossy[i]);
                        const double found =
                            probe.divergence(pool[copy], lossy[i]->original.name, bytes);
                        lossy[i]->divergence = std::isfinite(found) ? std::max(found, 0.0) : 0;
                      });
}

}  // namespace bitlathe
