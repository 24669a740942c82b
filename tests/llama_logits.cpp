// llama_logits MODEL ID...  writes the logits that llama.cpp gives after each token, as raw f32.
#include <llama.h>

#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  if (argc < 3) return 2;
  std::vector<llama_token> tokens;
  for (int i = 2; i < argc; ++i) tokens.push_back(std::stoi(argv[i]));

  ggml_backend_load_all();
  llama_model_params model_options = llama_model_default_params();
  model_options.n_gpu_layers = 0;
  llama_model* model = llama_model_load_from_file(argv[1], model_options);
  if (model == nullptr) return 1;

  // Full precision throughout, so that small differences from transformers show.
  llama_context_params options = llama_context_default_params();
  options.type_k = options.type_v = GGML_TYPE_F32;
  options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  options.n_threads = options.n_threads_batch = 1;
  llama_context* context = llama_init_from_model(model, options);
  if (context == nullptr) return 1;

  const auto count = static_cast<int>(tokens.size());
  std::vector<std::int8_t> wanted(tokens.size(), 1);
  llama_batch batch = llama_batch_get_one(tokens.data(), count);
  batch.logits = wanted.data();
  if (llama_decode(context, batch) != 0) return 1;
  const auto size = static_cast<std::size_t>(llama_vocab_n_tokens(llama_model_get_vocab(model)));
  for (int i = 0; i < count; ++i) {
    if (std::fwrite(llama_get_logits_ith(context, i), sizeof(float), size, stdout) != size)
      return 1;
  }
  llama_free(context);
  llama_model_free(model);
}
