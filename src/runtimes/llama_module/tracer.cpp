#include "runtimes/llama_module/tracer.h"

#include <fmt/format.h>

#include <bit>
#include <cmath>
#include <utility>

#include "core/sizes.h"

// llama.cpp exports this, and declares it in a header that it does not install.
ggml_cgraph* llama_graph_reserve(llama_context* context, std::uint32_t tokens,
                                 std::uint32_t sequences, std::uint32_t outputs);

namespace bitlathe {
namespace {

// llama.cpp gives each sequence room for a multiple of this many tokens.
constexpr std::size_t kCacheStep = 256;

/// For tensors that were given no memory. ggml makes views only of tensors with an address.
alignas(64) std::byte no_memory[1];

bool holds_weights(const ggml_tensor* tensor) {
  return tensor->buffer != nullptr &&
         ggml_backend_buffer_get_usage(tensor->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

/// Indexers of sparse attention rotate their keys by a matrix that llama.cpp makes itself.
bool is_rotation(const ggml_tensor* tensor) {
  const std::string_view name = tensor->name;
  return name.starts_with("cache_") && name.find("_rot_l") != std::string_view::npos;
}

/// An input's values. A rotation is Sylvester's Hadamard matrix.
SharedBytes bytes_of(const ggml_tensor* input) {
  const auto* first = static_cast<const std::byte*>(input->data);
  std::vector<float> rotation;
  if (is_rotation(input)) {
    const auto size = static_cast<std::size_t>(input->ne[0]);
    const float entry = 1 / std::sqrt(static_cast<float>(size));
    for (std::size_t i = 0; i < size * size; ++i)
      rotation.push_back(std::popcount(i / size & i % size) % 2 == 0 ? entry : -entry);
    first = std::as_bytes(std::span(rotation)).data();
  }
  return std::make_shared<std::vector<std::byte>>(first, first + ggml_nbytes(input));
}

}  // namespace

Tracer::Tracer(llama_model* model, const Size& size)
    : vocabulary_size_(llama_vocab_n_tokens(llama_model_get_vocab(model))) {
  start_llama();
  llama_context_params settings = llama_context_default_params();
  settings.n_seq_max = static_cast<std::uint32_t>(size.sequences);
  settings.n_ctx = static_cast<std::uint32_t>(size.sequences * round_up(size.length, kCacheStep));
  settings.n_batch = settings.n_ubatch = static_cast<std::uint32_t>(size.batch_tokens);
  settings.n_outputs_max = static_cast<std::uint32_t>(size.outputs);
  settings.n_threads = settings.n_threads_batch = 1;
  settings.cb_eval_user_data = this;
  settings.cb_eval = [](ggml_tensor* node, bool, void* self) {
    static_cast<Tracer*>(self)->on_node(node);
    return false;
  };
  context_.reset(llama_init_from_model(model, settings));
  if (!context_) fail_to_run();
  if (llama_get_memory(context_.get()) == nullptr)
    fail_to_run("it is an encoder, and predicts no next token");

  ggml_cgraph* graph = llama_graph_reserve(context_.get(), settings.n_batch, settings.n_seq_max,
                                           settings.n_outputs_max);
  if (graph == nullptr) fail_to_allocate(cpu_device(), "the model's graph");
  for (ggml_tensor* node : std::span(ggml_graph_nodes(graph), ggml_graph_n_nodes(graph))) {
    for (ggml_tensor* source : node->src) {
      if (source == nullptr) continue;
      ggml_tensor* owner = source->view_src != nullptr ? source->view_src : source;
      if (owner->buffer == nullptr || ggml_backend_buffer_get_size(owner->buffer) != 0) continue;
      owner->data = no_memory;
      if (!holds_weights(owner)) caches_[owner];
    }
  }
}

std::size_t Tracer::cache_bytes() const {
  std::size_t bytes = 0;
  for (const auto& [cache, kept] : caches_) bytes += ggml_nbytes(cache);
  return bytes;
}

void Tracer::keep_caches(ggml_backend_dev_t device) {
  for (auto& [cache, kept] : caches_) {
    if (ggml_is_empty(cache)) continue;
    kept = std::make_unique<DeviceTensor>(device, *cache, cache->type);
    ggml_backend_buffer_clear(kept->buffer.get(), 0);
  }
}

void Tracer::forget() { llama_memory_clear(llama_get_memory(context_.get()), false); }

Trace Tracer::trace(std::span<const BatchEntry> batch) {
  const llama_batch_ext_ptr entries(llama_batch_ext_init(context_.get()));
  for (const BatchEntry& entry : batch) {
    const std::int32_t index = llama_batch_ext_add_token(
        entries.get(), static_cast<llama_seq_id>(entry.sequence), entry.token);
    if (index < 0) fail_to_run(fmt::format("it does not take token {}", entry.token));
    const auto position = static_cast<llama_pos>(entry.position);
    llama_batch_ext_set_pos(entries.get(), index, &position);
    llama_batch_ext_set_output_logits(entries.get(), index, entry.wants_logits);
  }
  start_llama();
  const int status = llama_process(context_.get(), LLAMA_PROCESS_TYPE_DECODE, entries.get());
  // llama.cpp may use the same graph again.
  for (ggml_tensor* node : std::exchange(silenced_, {})) node->flags |= GGML_TENSOR_FLAG_COMPUTE;
  indices_.clear();
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  if (status != 0) fail_to_run();
  if (trace_.logits == TracedTensor::kNone) fail_to_run("it does not predict the next token");
  return std::exchange(trace_, {});
}

void Tracer::on_node(ggml_tensor* node) noexcept {
  // The graph also holds branches that this batch does not take.
  if ((node->flags & GGML_TENSOR_FLAG_COMPUTE) == 0) return;
  node->flags &= ~GGML_TENSOR_FLAG_COMPUTE;
  try {
    silenced_.push_back(node);
    if (indices_.contains(node)) fail_to_run("it splits a batch in several");
    const std::size_t index = index_of(node);
    const ggml_tensor& owner = trace_.tensors[trace_.tensors[index].owner].tensor;
    if ((node->flags & GGML_TENSOR_FLAG_OUTPUT) != 0 && node->ne[0] == vocabulary_size_ &&
        node->type == GGML_TYPE_F32 && ggml_is_contiguous(node) &&
        ggml_nbytes(node) == ggml_nbytes(&owner)) {
      trace_.logits = index;
    }
  } catch (...) {
    failure_ = std::current_exception();
  }
}

// NOLINTNEXTLINE(misc-no-recursion): a node's sources came before it, but for leaves.
std::size_t Tracer::index_of(const ggml_tensor* tensor) {
  if (tensor == nullptr) return TracedTensor::kNone;
  if (const auto found = indices_.find(tensor); found != indices_.end()) return found->second;
  TracedTensor traced = {.kind = {}, .tensor = *tensor, .sources = {}, .owner = 0};
  for (std::size_t i = 0; i < GGML_MAX_SRC; ++i) {
    traced.sources[i] = tensor->src[i] == tensor ? TracedTensor::kNone : index_of(tensor->src[i]);
  }
  traced.owner = tensor->view_src != nullptr ? index_of(tensor->view_src) : trace_.tensors.size();
  traced.kind = kind_of(traced, tensor);

  const std::size_t index = trace_.tensors.size();
  if (traced.kind == TracedTensor::Kind::Input) trace_.inputs[index] = bytes_of(tensor);
  if (traced.kind == TracedTensor::Kind::Kept) traced.kept = caches_.at(tensor)->tensor;
  trace_.tensors.push_back(traced);
  return indices_[tensor] = index;
}

TracedTensor::Kind Tracer::kind_of(const TracedTensor& traced, const ggml_tensor* tensor) const {
  using enum TracedTensor::Kind;
  if (tensor->op == GGML_OP_GET_ROWS && tensor->type == GGML_TYPE_F32 &&
      trace_.tensors[traced.sources[0]].kind == Weight && ggml_is_matrix(tensor->src[0]) &&
      trace_.tensors[traced.sources[1]].kind == Input && ggml_is_vector(tensor->src[1])) {
    return Lookup;
  }
  if (tensor->op != GGML_OP_NONE || tensor->view_src != nullptr) return Computed;
  if ((tensor->flags & GGML_TENSOR_FLAG_INPUT) != 0 || is_rotation(tensor)) return Input;
  if (holds_weights(tensor)) return Weight;
  const auto cache = caches_.find(tensor);
  return cache != caches_.end() && cache->second ? Kept : Blank;
}

}  // namespace bitlathe
