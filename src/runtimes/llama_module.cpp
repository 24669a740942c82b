// The adapter to llama.cpp. It is a module of its own, which llama_model.cpp loads.
#include "runtimes/llama_module.h"

#include <ggml-backend.h>
#include <llama-cpp.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <exception>
#include <map>
#include <mutex>
#include <utility>

#include "bitlathe/version.h"
#include "core/fail.h"
#include "core/memory.h"
#include "core/parallel.h"
#include "core/sizes.h"
#include "runtimes/llama_module/vocabulary.h"

namespace bitlathe {
namespace {

constexpr std::uint32_t kChunkTokens = 512;
// llama.cpp gives each sequence room for a multiple of this many tokens.
constexpr std::uint32_t kCacheStep = 256;
// What the graph of every architecture calls the output layer's input.
constexpr std::string_view kFinalState = "result_norm";

thread_local std::string first_error;

void start_llama() {
  static std::once_flag once;
  std::call_once(once, [] {
    llama_log_set(
        [](ggml_log_level level, const char* text, void*) {
          if (level == GGML_LOG_LEVEL_ERROR && first_error.empty())
            first_error.assign(text, std::strcspn(text, "\n"));
        },
        nullptr);
    llama_backend_init();
  });
  first_error.clear();
}

bool is_weight(const ggml_tensor* tensor) {
  return tensor != nullptr && tensor->op == GGML_OP_NONE && tensor->buffer != nullptr &&
         ggml_backend_buffer_get_usage(tensor->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

bool is_product(const ggml_tensor* node) {
  return (node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID) &&
         is_weight(node->src[0]) && node->src[1]->type == GGML_TYPE_F32 &&
         node->src[1]->nb[0] == sizeof(float);
}

bool reads_matrix(const ggml_tensor* node) {
  return is_product(node) || (node->op == GGML_OP_GET_ROWS && is_weight(node->src[0]));
}

void release_pages(const ggml_tensor* weight) {
  if (std::string_view(ggml_backend_buffer_name(weight->buffer)) != "CPU_Mapped") return;
  release_mapped_pages(weight->data, ggml_nbytes(weight));
}

/// Copies the rows of `input` that meet one of `matrices` stacked matrices. With `experts`, which
/// is [tokens][experts used], the input is [tokens][1 or experts used][columns].
void gather_rows(const ggml_tensor* input, const ggml_tensor* experts, std::int64_t matrices,
                 std::int64_t matrix, std::vector<float>& rows) {
  const auto at = [](const ggml_tensor* tensor, std::int64_t i1, std::int64_t i2, std::int64_t i3) {
    return static_cast<const char*>(tensor->data) + i1 * tensor->nb[1] + i2 * tensor->nb[2] +
           i3 * tensor->nb[3];
  };
  const auto take = [&](std::int64_t i1, std::int64_t i2, std::int64_t i3) {
    const auto* row = reinterpret_cast<const float*>(at(input, i1, i2, i3));
    rows.insert(rows.end(), row, row + input->ne[0]);
  };
  rows.clear();
  if (experts != nullptr) {
    for (std::int64_t token = 0; token < input->ne[2]; ++token) {
      const auto* chosen = reinterpret_cast<const std::int32_t*>(at(experts, token, 0, 0));
      for (std::int64_t used = 0; used < experts->ne[0]; ++used) {
        if (chosen[used] == matrix) take(used % input->ne[1], token, 0);
      }
    }
    return;
  }
  const std::int64_t shared = input->ne[2] / matrices;
  for (std::int64_t i3 = 0; i3 < input->ne[3]; ++i3) {
    for (std::int64_t i2 = matrix * shared; i2 < (matrix + 1) * shared; ++i2) {
      for (std::int64_t i1 = 0; i1 < input->ne[1]; ++i1) take(i1, i2, i3);
    }
  }
}

class LoadedModel final : public LlamaModel {
 public:
  LoadedModel(const std::filesystem::path& path, int threads, const Context& context)
      : threads_(threads), context_(context) {
    start_llama();
    llama_model_params settings = llama_model_default_params();
    std::array<ggml_backend_dev_t, 1> no_devices = {};
    settings.devices = no_devices.data();
    settings.n_gpu_layers = 0;
    // Repacked weights would be copies, in layouts of their own.
    settings.use_extra_bufts = false;
    model_.reset(llama_model_load_from_file(path.c_str(), settings));
    if (!model_) fail_to_run(first_error);
    vocabulary_ = make_vocabulary(model_.get());
    if (llama_model_has_encoder(model_.get()) || llama_model_is_diffusion(model_.get()) ||
        llama_vocab_type(llama_model_get_vocab(model_.get())) == LLAMA_VOCAB_TYPE_NONE) {
      fail_to_run("it is not a model that reads text and predicts the next token");
    }
    chunk_tokens_ =
        std::clamp<std::uint32_t>(llama_model_n_ctx_train(model_.get()), 8, kChunkTokens);
    runner_ = make_runner(1, chunk_tokens_);
    if (llama_get_memory(runner_.get()) == nullptr)
      fail_to_run("it is an encoder, and predicts no next token");

    surveying_ = true;
    logits(std::vector<Token>(2, 0), 0);
    surveying_ = false;
  }

  [[nodiscard]] std::size_t chunk_tokens() const override { return chunk_tokens_; }
  [[nodiscard]] const LlamaVocabulary& vocabulary() const override { return *vocabulary_; }
  [[nodiscard]] const std::vector<WeightProduct>& products() const override { return products_; }
  void set_threads(int threads) override { threads_ = threads; }

  std::span<const float> logits(std::span<const Token> tokens, std::size_t first) override {
    run_text(tokens, first);
    const float* all = llama_get_logits(runner_.get());
    if (all == nullptr) fail_to_run("it does not predict the next token");
    return {all, (tokens.size() - first) * vocabulary_size()};
  }

  void observe(std::span<const Token> tokens, const std::set<std::string>& weights,
               const Observer& observer) override {
    const auto last = std::find_if(
        products_.rbegin(), products_.rend(),
        [&](const WeightProduct& product) { return weights.contains(product.weight); });
    if (last == products_.rend()) return;
    watch_ = {&weights, &observer, last->weight};
    // Logits are asked of every token, or the last layer would see only some.
    run_text(tokens, 0);
  }

  std::span<const float> logits_with(const std::string& weight, std::span<std::byte> bytes,
                                     std::span<const Token> tokens) override {
    // A tied embedding may be two tensors of one name.
    std::vector<std::pair<ggml_tensor*, void*>> originals;
    for (auto [entry, end] = weights_.equal_range(weight); entry != end; ++entry) {
      originals.emplace_back(entry->second, std::exchange(entry->second->data, bytes.data()));
    }
    const auto restore = [&](LoadedModel*) {
      for (const auto& [tensor, data] : originals) tensor->data = data;
      substitute_ = nullptr;
    };
    const std::unique_ptr<LoadedModel, decltype(restore)> restorer(this, restore);
    substitute_ = bytes.data();
    return logits(tokens, 0);
  }

  [[nodiscard]] std::size_t bytes_per_sampled_sequence() override {
    const std::size_t cached = llama_memory_seq_pos_max(llama_get_memory(runner_.get()), 0) + 1;
    const std::size_t state = llama_state_seq_get_size(runner_.get(), 0);
    return state * divide_up(kCacheStep, std::max<std::size_t>(cached, 1)) +
           3 * vocabulary_size() * sizeof(float);
  }

  void sample(
      std::size_t count, std::size_t length,
      const std::function<Token(std::size_t, std::size_t, std::span<const float>)>& next) override {
    const llama_context_ptr sampler = make_runner(count, length);
    for (std::size_t position = 0; position < length; ++position) {
      const Batch batch(sampler.get());
      for (std::size_t i = 0; i < count; ++i) {
        std::span<const float> logits;
        if (position != 0)
          logits = {llama_get_logits_ith(sampler.get(), static_cast<int>(i)), vocabulary_size()};
        batch.add(next(i, position, logits), position, i, true);
      }
      if (position + 1 < length) run(sampler.get(), batch);
    }
  }

 private:
  struct Batch {
    explicit Batch(llama_context* runner) : entries(llama_batch_ext_init(runner)) {}

    void add(Token token, std::size_t position, std::size_t sequence, bool wants_logits) const {
      const std::int32_t index =
          llama_batch_ext_add_token(entries.get(), static_cast<llama_seq_id>(sequence), token);
      if (index < 0) fail_to_run(fmt::format("it does not take token {}", token));
      const auto place = static_cast<llama_pos>(position);
      llama_batch_ext_set_pos(entries.get(), index, &place);
      llama_batch_ext_set_output_logits(entries.get(), index, wants_logits);
    }

    llama_batch_ext_ptr entries;
  };

  /// What `observe` was asked for, during one run.
  struct Watch {
    const std::set<std::string>* weights = nullptr;
    const Observer* observer = nullptr;
    std::string last_weight = {};
    bool finished = false;
  };

  [[noreturn]] static void fail_to_run(std::string_view reason) {
    fail(ErrorCode::Unsupported,
         "llama.cpp cannot run this model: {}; quantizing it without calibration does not need to",
         reason);
  }

  llama_context_ptr make_runner(std::size_t sequences, std::size_t length) {
    llama_context_params settings = llama_context_default_params();
    settings.n_seq_max = static_cast<std::uint32_t>(sequences);
    settings.n_ctx = static_cast<std::uint32_t>(sequences * round_up(length, kCacheStep));
    settings.n_batch = settings.n_ubatch =
        static_cast<std::uint32_t>(sequences > 1 ? sequences : length);
    settings.cb_eval_user_data = settings.abort_callback_data = this;
    settings.cb_eval = [](ggml_tensor* node, bool ask, void* self) {
      return static_cast<LoadedModel*>(self)->on_node(node, ask);
    };
    settings.abort_callback = [](void* self) {
      return static_cast<LoadedModel*>(self)->should_stop();
    };
    llama_context_ptr runner(llama_init_from_model(model_.get(), settings));
    if (!runner) fail_to_run(first_error);
    return runner;
  }

  void run_text(std::span<const Token> tokens, std::size_t first_output) {
    const Batch batch(runner_.get());
    for (std::size_t i = 0; i < tokens.size(); ++i) batch.add(tokens[i], i, 0, i >= first_output);
    llama_memory_clear(llama_get_memory(runner_.get()), true);
    run(runner_.get(), batch);
  }

  void run(llama_context* runner, const Batch& batch) {
    llama_set_n_threads(runner, threads_, threads_);
    first_error.clear();
    const int status = llama_process(runner, LLAMA_PROCESS_TYPE_DECODE, batch.entries.get());
    const bool stopped_on_purpose = std::exchange(watch_, {}).finished;
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
    throw_if_cancelled(context_);
    if (status != 0 && !stopped_on_purpose) fail_to_run(first_error);
  }

  [[nodiscard]] bool should_stop() const {
    return watch_.finished || failure_ || context_.cancelled();
  }

  /// Asked whether a node is wanted, and called again when a wanted one has been computed.
  bool on_node(ggml_tensor* node, bool ask) noexcept {
    const bool is_final_state = watch_.weights != nullptr &&
                                watch_.weights->contains(output_weight_) &&
                                node->name == kFinalState;
    if (ask) return reads_matrix(node) || is_final_state;
    try {
      if (surveying_) {
        survey(node);
      } else if (is_final_state) {
        // Seen here, the costly product with the output layer need not be computed.
        show(output_weight_, node, nullptr, 1);
      } else if (is_product(node) && watch_.weights != nullptr &&
                 watch_.weights->contains(node->src[0]->name)) {
        show(node->src[0]->name, node->src[1], node->src[2], node->src[0]->ne[2]);
      }
      if (reads_matrix(node) && node->src[0]->data != substitute_) release_pages(node->src[0]);
    } catch (...) {
      failure_ = std::current_exception();
    }
    return true;
  }

  void survey(ggml_tensor* node) {
    ggml_tensor* weight = node->src[0];
    const auto [first, end] = weights_.equal_range(weight->name);
    if (std::none_of(first, end, [&](const auto& entry) { return entry.second == weight; }))
      weights_.emplace(weight->name, weight);
    if (!is_product(node) || weight->ne[3] != 1 || !multiplied_.insert(weight->name).second) return;
    const auto input =
        first_weights_.try_emplace({node->src[1], node->src[2], weight->ne[2]}, weight->name).first;
    products_.push_back({weight->name, input->second, static_cast<std::size_t>(weight->ne[0]),
                         static_cast<std::size_t>(weight->ne[2])});
    if (node->src[1]->name == kFinalState) output_weight_ = input->second;
  }

  void show(const std::string& weight, const ggml_tensor* input, const ggml_tensor* experts,
            std::int64_t matrices) {
    if (should_stop()) return;
    for (std::int64_t matrix = 0; matrix < matrices; ++matrix) {
      gather_rows(input, experts, matrices, matrix, rows_);
      (*watch_.observer)(weight, static_cast<std::size_t>(matrix), rows_);
    }
    watch_.finished = weight == watch_.last_weight;
  }

  int threads_;
  const Context& context_;
  llama_model_ptr model_;
  llama_context_ptr runner_;
  std::unique_ptr<LlamaVocabulary> vocabulary_;
  std::uint32_t chunk_tokens_ = 0;

  // What the first run found in the graph.
  bool surveying_ = false;
  std::multimap<std::string, ggml_tensor*> weights_;
  std::set<std::string> multiplied_;
  std::map<std::tuple<const ggml_tensor*, const ggml_tensor*, std::int64_t>, std::string>
      first_weights_;
  std::vector<WeightProduct> products_;
  std::string output_weight_;

  Watch watch_;
  const void* substitute_ = nullptr;
  std::vector<float> rows_;
  std::exception_ptr failure_;
};

/// llama.cpp passes structs by value, and changes them between releases that share a file name.
void require_release_of_headers() {
  const std::string loaded = fmt::format("{} ({})", llama_version(), ggml_commit());
  if (loaded == BITLATHE_LLAMA_RELEASE) return;
  fail(ErrorCode::Unsupported,
       "bitlathe was built for llama.cpp {}, and finds {}; keep that one out of the process "
       "(see LD_LIBRARY_PATH and LD_PRELOAD), or build bitlathe again",
       BITLATHE_LLAMA_RELEASE, loaded);
}

std::unique_ptr<LlamaModel> load_model(const std::filesystem::path& path, int threads,
                                       const Context& context) {
  require_release_of_headers();
  return std::make_unique<LoadedModel>(path, threads, context);
}

}  // namespace

extern "C" [[gnu::visibility("default")]] constexpr LlamaModule bitlathe_llama_module = {
    version, load_model};

}  // namespace bitlathe
