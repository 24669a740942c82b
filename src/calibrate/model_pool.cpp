#include "calibrate/model_pool.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "core/memory.h"
#include "core/parallel.h"
#include "core/sizes.h"

namespace bitlathe {
namespace {

// Texts have a few dozen chunks, and more copies than this would mostly wait for one another.
constexpr std::size_t kMostCopies = 8;
constexpr std::size_t kMostSampledAtOnce = 80;

}  // namespace

std::size_t memory_limit(std::string_view max_memory) {
  return max_memory.empty() ? physical_memory_bytes() / 2
                            : parse_bytes(max_memory, "the memory limit");
}

ModelPool::ModelPool(std::filesystem::path path, const Context& context, std::size_t copies)
    : path_(std::move(path)), context_(context) {
  resize(copies);
}

ModelPool::ModelPool(std::filesystem::path path, const Context& context)
    : path_(std::move(path)), context_(context) {
  const std::size_t before = resident_bytes();
  resize(1);
  LlamaModel& model = *copies_.front();
  model.set_threads(context.threads() / static_cast<int>(copies_within(SIZE_MAX, 1)));
  const std::size_t half = model.chunk_tokens() / 2;
  const auto start = std::chrono::steady_clock::now();
  const std::size_t logit_bytes = model.logits(std::vector<Token>(2 * half, 0), half).size_bytes();
  seconds_per_chunk_ =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() /
      static_cast<double>(copies_within(SIZE_MAX, 1));
  // Observing has room made for the logits of the other half too.
  bytes_per_copy_ = std::max(resident_bytes(), before) - before + logit_bytes;
  resize(1);
}

std::size_t ModelPool::copies_within(std::size_t bytes, std::size_t bytes_each) const {
  const std::size_t most = std::min(static_cast<std::size_t>(context_.threads()), kMostCopies);
  return std::clamp<std::size_t>(bytes / std::max<std::size_t>(bytes_each, 1), 1, most);
}

TextWriter ModelPool::writer(std::size_t spare_bytes) const {
  return [this, spare_bytes](std::size_t sequences, std::size_t length, const NextToken& next) {
    const std::size_t affordable = spare_bytes / size() / copies_[0]->bytes_per_sampled_sequence();
    const std::size_t batches =
        divide_up(sequences, std::clamp<std::size_t>(affordable, 1, kMostSampledAtOnce));
    for_each_on_workers(
        context_, "writing text", batches, size(), [&](std::size_t batch, std::size_t copy) {
          const std::size_t first = sequences * batch / batches;
          copies_[copy]->sample(
              sequences * (batch + 1) / batches - first, length,
              [&](std::size_t i, std::size_t position, std::span<const float> logits) {
                return next(first + i, position, logits);
              });
        });
  };
}

void ModelPool::resize(std::size_t copies) {
  const int threads = context_.threads() / static_cast<int>(copies);
  copies_.resize(copies);
  for (auto& copy : copies_) {
    if (!copy) copy = LlamaModel::load(path_, threads, context_);
    copy->set_threads(threads);
  }
}

}  // namespace bitlathe
