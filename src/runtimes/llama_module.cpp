// The adapter to llama.cpp. It is a module of its own, which llama_model.cpp loads.
#include "runtimes/llama_module.h"

#include <llama-cpp.h>

#include <algorithm>
#include <array>
#include <utility>

#include "bitlathe/version.h"
#include "core/fail.h"
#include "core/parallel.h"
#include "runtimes/llama_module/tracer.h"
#include "runtimes/llama_module/vocabulary.h"
#include "runtimes/llama_module/worker.h"

namespace bitlathe {
namespace {

bool is_same_operation(const TracedTensor& a, const TracedTensor& b) {
  return a.tensor.op == b.tensor.op && a.sources == b.sources &&
         a.tensor.view_offs == b.tensor.view_offs && std::ranges::equal(a.tensor.ne, b.tensor.ne) &&
         std::ranges::equal(a.tensor.op_params, b.tensor.op_params);
}

class HeaderModel final : public LlamaModel {
 public:
  HeaderModel(std::FILE* file, const Options& options, const Context& context)
      : layer_of_(options.layer_of), context_(context) {
    start_llama();
    device_ = find_device(options.device);
    llama_model_params settings = llama_model_default_params();
    std::array<ggml_backend_dev_t, 1> no_devices = {};
    settings.devices = no_devices.data();
    settings.n_gpu_layers = 0;
    settings.use_extra_bufts = false;
    settings.no_alloc = true;
    settings.load_mode = LLAMA_LOAD_MODE_NONE;
    settings.lazy_mode = LLAMA_LAZY_MODE_OFF;
    model_.reset(llama_model_load_from_file_ptr(file, settings));
    if (!model_) fail_to_run();
    if (llama_model_has_encoder(model_.get()) || llama_model_is_diffusion(model_.get()) ||
        llama_vocab_type(llama_model_get_vocab(model_.get())) == LLAMA_VOCAB_TYPE_NONE) {
      fail_to_run("it is not a model that reads text and predicts the next token");
    }
    vocabulary_ = make_vocabulary(model_.get());
  }

  [[nodiscard]] const LlamaVocabulary& vocabulary() const override { return *vocabulary_; }
  [[nodiscard]] std::size_t longest_text() const override {
    return static_cast<std::size_t>(llama_model_n_ctx_train(model_.get()));
  }
  [[nodiscard]] std::string device_name() const override { return ggml_backend_dev_name(device_); }
  [[nodiscard]] bool is_on_cpu() const override { return device_ == cpu_device(); }
  [[nodiscard]] std::size_t free_device_bytes() const override {
    std::size_t free = 0;
    std::size_t total = 0;
    ggml_backend_dev_memory(device_, &free, &total);
    return free;
  }
  [[nodiscard]] std::unique_ptr<LlamaWorker> make_worker(int threads) const override {
    return make_device_worker(device_, threads, context_);
  }

  [[nodiscard]] std::unique_ptr<LlamaGraph> trace(std::span<const std::vector<Token>> chunks,
                                                  std::size_t outputs) const override {
    const std::size_t length = chunks.front().size();
    Tracer tracer(model_.get(), {1, length, length, outputs});
    Trace first;
    std::vector<RunInputs> runs;
    for (const std::vector<Token>& chunk : chunks) {
      throw_if_cancelled(context_);
      std::vector<BatchEntry> batch(length);
      for (std::size_t i = 0; i < length; ++i) batch[i] = {chunk[i], i, 0, i + outputs >= length};
      tracer.forget();
      Trace trace = tracer.trace(batch);
      if (runs.empty()) first = trace;
      if (!std::ranges::equal(trace.tensors, first.tensors, is_same_operation))
        fail_to_run("its operations change with the text");
      for (auto& [index, bytes] : trace.inputs) {
        if (*bytes == *first.inputs[index]) bytes = first.inputs[index];
      }
      runs.push_back(std::move(trace.inputs));
    }
    return std::make_unique<TracedGraph>(std::move(first.tensors), std::move(runs), first.logits,
                                         layer_of_, device_);
  }

  [[nodiscard]] Stepper start_sequences(std::size_t count, std::size_t length) const override {
    const auto tracer =
        std::make_shared<Tracer>(model_.get(), Tracer::Size{count, length, count, count});
    tracer->keep_caches(device_);
    return [this, tracer, position = std::size_t{0}](std::span<const Token> tokens) mutable {
      std::vector<BatchEntry> batch(tokens.size());
      for (std::size_t i = 0; i < tokens.size(); ++i) batch[i] = {tokens[i], position, i, true};
      ++position;
      Trace trace = tracer->trace(batch);
      return std::make_unique<TracedGraph>(std::move(trace.tensors), std::vector{trace.inputs},
                                           trace.logits, layer_of_, device_);
    };
  }

  [[nodiscard]] std::size_t cache_bytes(std::size_t length) const override {
    return Tracer(model_.get(), {1, length, 1, 1}).cache_bytes();
  }

 private:
  int (*layer_of_)(std::string_view);
  const Context& context_;
  ggml_backend_dev_t device_ = nullptr;
  llama_model_ptr model_;
  std::unique_ptr<LlamaVocabulary> vocabulary_;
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

std::unique_ptr<LlamaModel> load_model(std::FILE* file, const LlamaModel::Options& options,
                                       const Context& context) {
  require_release_of_headers();
  return std::make_unique<HeaderModel>(file, options, context);
}

}  // namespace

extern "C" [[gnu::visibility("default")]] constexpr LlamaModule bitlathe_llama_module = {
    version, load_model};

}  // namespace bitlathe
