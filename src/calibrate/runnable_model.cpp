#include "calibrate/runnable_model.h"

#include <algorithm>

#include "codecs/codec.h"
#include "core/fail.h"
#include "core/memory.h"
#include "core/parallel.h"
#include "engine/strips.h"
#include "models/roles.h"

namespace bitlathe {
namespace {

constexpr std::size_t kDefaultChunkTokens = 512;
constexpr std::size_t kMostLogits = std::size_t{1} << 28;

/// GGUF can hold matrices of f64 and of integers, but ggml cannot compute with them.
void require_runnable_type(const StoredTensor& matrix) {
  const Codec& codec = codec_of(matrix.meta.dtype());
  if (codec.kind != CodecKind::Integer && codec.dtype != DType::F64) return;
  fail(ErrorCode::Unsupported,
       "llama.cpp cannot run \"{}\", which is {}; write the model with --scheme f32 first",
       matrix.name, codec.name);
}

}  // namespace

RunnableModel::RunnableModel(const GgufModel& model, const std::string& device,
                             const Context& context)
    : stored_(model),
      device_(device),
      context_(context),
      llama_(LlamaModel::load(model, {device, GgufRoles::layer}, context)) {
  for (const StoredTensor& stored : model.tensors) tensors_[stored.name] = &stored;
}

RunnableModel RunnableModel::with(std::span<const StoredTensor> changed) const {
  RunnableModel other = *this;
  for (const StoredTensor& tensor : changed) {
    const auto found = other.tensors_.find(tensor.name);
    if (found != other.tensors_.end() && found->second->meta == tensor.meta)
      found->second = &tensor;
  }
  return other;
}

const StoredTensor& RunnableModel::tensor(const std::string& name) const {
  if (const auto found = tensors_.find(name); found != tensors_.end()) return *found->second;
  fail(ErrorCode::Unsupported,
       "llama.cpp runs this model with a weight \"{}\" that is not in it, so bitlathe cannot; "
       "quantizing it without calibration does not need to",
       name);
}

std::size_t RunnableModel::chunk_tokens(const CalibrationRecipe& recipe) const {
  const std::size_t wanted = recipe.chunk_tokens;
  const std::size_t longest = std::max<std::size_t>(llama_->longest_text(), 8);
  if (wanted > longest) {
    fail(ErrorCode::InvalidArgument,
         "--context {} is longer than this model was trained for; give at most {}", wanted,
         longest);
  }
  // Tracing the graph fills an attention mask and copies it, before any budget can be drawn up.
  if (const std::size_t masks = 2 * sizeof(float) * wanted * wanted; masks > recipe.memory_limit) {
    fail(ErrorCode::LimitExceeded,
         "--context {} takes over {} of memory, and the limit is {}; shorten it, or raise "
         "--max-memory",
         wanted, megabytes(masks), megabytes(recipe.memory_limit));
  }
  return wanted != 0 ? wanted : std::min(longest, kDefaultChunkTokens);
}

std::unique_ptr<LlamaGraph> RunnableModel::trace(std::span<const std::vector<Token>> chunks,
                                                 std::size_t outputs) const {
  const std::size_t most = std::max(kMostLogits / llama_->vocabulary().size(), kDefaultChunkTokens);
  return llama_->trace(chunks, std::min(outputs, most));
}

std::shared_ptr<const LlamaWeight> RunnableModel::load(const LlamaGraph& graph,
                                                       const StoredTensor& tensor) const {
  const Codec& codec = codec_of(tensor.meta.dtype());
  Strips strips;
  strips.add(tensor);
  return graph.load(tensor.name, codec.gguf_type.value_or(0), [&](std::span<std::byte> bytes) {
    parallel_for(context_, strips.size(), 1, [&](std::size_t i, std::size_t) {
      const std::size_t offset = codec.row_bytes(strips[i].first);
      tensor.read(offset, bytes.subspan(offset, codec.row_bytes(strips[i].count)));
    });
  });
}

StageWeights RunnableModel::load(const LlamaGraph& graph, std::size_t stage) const {
  for (const InputSite& site : graph.stages()[stage].sites) {
    for (const std::string& name : site.weights) require_runnable_type(tensor(name));
  }
  for (const std::string& name : graph.stages()[stage].tables) require_runnable_type(tensor(name));
  StageWeights weights;
  for (const std::string& name : graph.stages()[stage].weights)
    weights.loaded[name] = load(graph, tensor(name));
  for (const std::string& name : graph.stages()[stage].tables) weights.tables[name] = &tensor(name);
  return weights;
}

StageWeights RunnableModel::replace(const LlamaGraph& graph, StageWeights weights,
                                    const StoredTensor& changed) const {
  if (weights.loaded.contains(changed.name)) weights.loaded[changed.name] = load(graph, changed);
  if (weights.tables.contains(changed.name)) weights.tables[changed.name] = &changed;
  return weights;
}

std::size_t RunnableModel::weight_bytes(const Stage& stage) const {
  std::size_t bytes = 0;
  for (const std::string& name : stage.weights) bytes += tensor(name).meta.byte_size();
  return bytes;
}

std::vector<std::unique_ptr<LlamaWorker>> RunnableModel::make_workers(std::size_t most) const {
  const auto threads = static_cast<std::size_t>(context_.threads());
  const std::size_t count = llama_->is_on_cpu() ? std::clamp<std::size_t>(most, 1, threads) : 1;
  std::vector<std::unique_ptr<LlamaWorker>> workers(count);
  for (std::size_t i = 0; i < count; ++i)
    workers[i] = llama_->make_worker(static_cast<int>((threads + i) / count));
  return workers;
}

}  // namespace bitlathe
