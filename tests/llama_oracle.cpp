// The current llama.cpp as a judge, for tests/llama_cpp.py. Numbers come and go as raw bytes.
//
// Its arguments are one of these:
//
//   tokenize MODEL                        text in, i32 ids out
//   logits MODEL                          i32 ids in, f32 logits after each out
//   predict MODEL LENGTH THREADS          chunks of ids in, their second halves' logits out
//   embeddings MODEL                      i32 ids in, f32 pooled vector or scores out
//   image MODEL PROJECTOR WIDTH HEIGHT    RGB bytes in, an i32 width and f32 rows out
//   quantize MODEL OUTPUT FILE_TYPE THREADS IMATRIX [REGEX TYPE]...
//   serve PORT                            a CPU on loopback, by ggml's RPC back end
//
// For `quantize`, an empty OUTPUT makes a dry run, IMATRIX is a GGUF file or empty, and each pair
// is a --tensor-type, with ggml's number for the type.
#include <ggml-cpp.h>
#include <ggml-rpc.h>
#include <llama-cpp.h>
#include <mtmd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <span>
#include <string>
#include <vector>

namespace {

void require(bool condition, const char* failure) {
  if (condition) return;
  std::fprintf(stderr, "llama_oracle: %s\n", failure);
  std::_Exit(1);
}

template <class T>
std::vector<T> read_input() {
  std::vector<T> items;
  for (T item; std::fread(&item, sizeof item, 1, stdin) == 1;) items.push_back(item);
  return items;
}

template <class T>
void write_output(const T* items, std::size_t count) {
  require(count == 0 || items != nullptr, "the model gives no such output");
  require(std::fwrite(items, sizeof(T), count, stdout) == count, "cannot write");
}

llama_model_ptr load_model(const char* path, bool vocabulary_only = false) {
  llama_model_params options = llama_model_default_params();
  options.n_gpu_layers = 0;
  options.vocab_only = vocabulary_only;
  llama_model_ptr model(llama_model_load_from_file(path, options));
  require(model != nullptr, "cannot load the model");
  return model;
}

/// Gives outputs from token `first` on.
void process(llama_context* context, std::span<const llama_token> ids, llama_pos first) {
  const llama_batch_ext_ptr batch(llama_batch_ext_init(context));
  for (const llama_token id : ids) {
    const llama_pos position = llama_batch_ext_add_token(batch.get(), 0, id);
    require(position >= 0, "an id is outside the vocabulary");
    llama_batch_ext_set_pos(batch.get(), position, &position);
    llama_batch_ext_set_output_logits(batch.get(), position, position >= first);
  }
  require(llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch.get()) == 0,
          "cannot run the model");
}

/// Runs the input's ids in full precision, so that small differences from transformers show.
llama_context_ptr run_ids(llama_model* model, std::span<const llama_token> ids, bool embeddings) {
  llama_context_params options = llama_context_default_params();
  options.n_ctx = options.n_batch = options.n_ubatch = std::max<std::uint32_t>(ids.size(), 32);
  options.type_k = options.type_v = GGML_TYPE_F32;
  options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  options.n_threads = options.n_threads_batch = 1;
  options.embeddings = embeddings;
  llama_context_ptr context(llama_init_from_model(model, options));
  require(context != nullptr, "cannot make a context");
  process(context.get(), ids, 0);
  return context;
}

/// With llama.cpp's own settings, as users run it.
void predict(const char* path, int length, int threads) {
  const llama_model_ptr model = load_model(path);
  llama_context_params options = llama_context_default_params();
  options.n_ctx = options.n_batch = options.n_ubatch = length;
  options.n_threads = options.n_threads_batch = threads;
  const llama_context_ptr context(llama_init_from_model(model.get(), options));
  require(context != nullptr, "cannot make a context");
  const std::size_t vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model.get()));
  const std::vector<llama_token> ids = read_input<llama_token>();
  for (std::size_t first = 0; first + length <= ids.size(); first += length) {
    llama_memory_clear(llama_get_memory(context.get()), true);
    process(context.get(), std::span(ids).subspan(first, length), length / 2);
    // The last token has no next one.
    write_output(llama_get_logits(context.get()), (length - length / 2 - 1) * vocabulary);
  }
}

void tokenize(const char* path) {
  const llama_model_ptr model = load_model(path, true);
  const std::vector<char> text = read_input<char>();
  // A normalizer may turn one byte into several tokens.
  std::vector<llama_token> ids(4 * text.size() + 8);
  const int count = llama_tokenize(llama_model_get_vocab(model.get()),
                                   text.empty() ? "" : text.data(), static_cast<int>(text.size()),
                                   ids.data(), static_cast<int>(ids.size()), true, true);
  require(count >= 0, "too many tokens");
  write_output(ids.data(), count);
}

void logits(const char* path) {
  const llama_model_ptr model = load_model(path);
  const std::vector<llama_token> ids = read_input<llama_token>();
  const llama_context_ptr context = run_ids(model.get(), ids, false);
  write_output(llama_get_logits(context.get()),
               ids.size() * llama_vocab_n_tokens(llama_model_get_vocab(model.get())));
}

void embeddings(const char* path) {
  const llama_model_ptr model = load_model(path);
  const std::vector<llama_token> ids = read_input<llama_token>();
  const llama_context_ptr context = run_ids(model.get(), ids, true);
  const auto pooling = llama_pooling_type(context.get());
  const std::size_t width = pooling == LLAMA_POOLING_TYPE_RANK
                                ? llama_model_n_cls_out(model.get())
                                : llama_model_n_embd_out(model.get());
  if (pooling == LLAMA_POOLING_TYPE_NONE) {
    write_output(llama_get_embeddings(context.get()), ids.size() * width);
  } else {
    write_output(llama_get_embeddings_seq(context.get(), 0), width);
  }
}

void image(const char* path, const char* projector_path, int width, int height) {
  const llama_model_ptr model = load_model(path);
  mtmd_context_params options = mtmd_context_params_default();
  options.use_gpu = options.warmup = false;
  options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  options.n_threads = 1;
  // Otherwise a small picture is enlarged, and the comparison is one of resizing filters.
  options.image_min_tokens = 1;
  const mtmd::context_ptr projector(mtmd_init_from_file(projector_path, model.get(), options));
  require(projector != nullptr, "cannot load the projector");

  const auto pixels = read_input<unsigned char>();
  require(pixels.size() == std::size_t{3} * width * height, "the picture has another size");
  const mtmd::bitmap_ptr bitmap(mtmd_bitmap_init(width, height, pixels.data()));
  const mtmd_input_part part = {nullptr, bitmap.get()};
  const mtmd_input_part* const parts = &part;
  const mtmd::input_chunks_ptr chunks(mtmd_input_chunks_init());
  require(mtmd_tokenize_from_parts(projector.get(), chunks.get(), &parts, 1, false) == 0,
          "cannot prepare the picture");

  const std::int32_t row = llama_model_n_embd_inp(model.get());
  write_output(&row, 1);
  for (std::size_t i = 0; i < mtmd_input_chunks_size(chunks.get()); ++i) {
    const mtmd_input_chunk* chunk = mtmd_input_chunks_get(chunks.get(), i);
    if (mtmd_input_chunk_get_type(chunk) != MTMD_INPUT_CHUNK_TYPE_IMAGE) continue;
    require(mtmd_encode_chunk(projector.get(), chunk) == 0, "cannot run the projector");
    write_output(mtmd_get_output_embd(projector.get()), row * mtmd_input_chunk_get_n_tokens(chunk));
  }
}

/// Turns an imatrix's sums into means, in place, and names each by its weight.
std::vector<llama_model_imatrix_data> importance_in(ggml_context* tensors) {
  std::vector<llama_model_imatrix_data> entries;
  for (ggml_tensor* sums = ggml_get_first_tensor(tensors); sums != nullptr;
       sums = ggml_get_next_tensor(tensors, sums)) {
    std::string name = sums->name;
    if (!name.ends_with(".in_sum2")) continue;
    name.resize(name.rfind('.'));
    const ggml_tensor* counts = ggml_get_tensor(tensors, (name + ".counts").c_str());
    require(counts != nullptr, "the imatrix lacks counts");
    const std::span values(static_cast<float*>(sums->data), ggml_nelements(sums));
    const std::size_t columns = values.size() / ggml_nelements(counts);
    for (std::size_t i = 0; i < values.size(); ++i) {
      const float count = static_cast<const float*>(counts->data)[i / columns];
      values[i] = count > 0 ? values[i] / count : 1;
    }
    entries.push_back({ggml_set_name(sums, name.c_str())->name, values.data(), values.size()});
  }
  entries.push_back({});
  return entries;
}

void quantize(const char* path, const char* output, int file_type, int threads, const char* imatrix,
              std::span<char*> tensor_types) {
  llama_model_quantize_params options = llama_model_quantize_default_params();
  std::vector<llama_model_tensor_override> overrides;
  for (std::size_t i = 0; i + 1 < tensor_types.size(); i += 2)
    overrides.push_back({tensor_types[i], static_cast<ggml_type>(std::stoi(tensor_types[i + 1]))});
  if (!overrides.empty()) {
    overrides.push_back({nullptr, GGML_TYPE_COUNT});
    options.tt_overrides = overrides.data();
  }
  options.ftype = static_cast<llama_ftype>(file_type);
  options.nthread = threads;
  options.dry_run = *output == '\0';
  ggml_context_ptr owner;
  std::vector<llama_model_imatrix_data> importance;
  if (*imatrix != '\0') {
    ggml_context* tensors = nullptr;
    const gguf_context_ptr file(gguf_init_from_file(imatrix, {false, &tensors}));
    require(file != nullptr, "cannot read the imatrix");
    owner.reset(tensors);
    importance = importance_in(tensors);
    options.imatrix = importance.data();
  }
  require(llama_model_quantize(path, output, &options) == 0, "cannot quantize");
}

void serve(const std::string& port) {
  ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  ggml_backend_rpc_start_server(("127.0.0.1:" + port).c_str(), nullptr, 1, 1, &cpu);
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  const std::string task = argc > 1 ? argv[1] : "";
  llama_backend_init();
  if (task == "tokenize" && argc == 3) {
    tokenize(argv[2]);
  } else if (task == "logits" && argc == 3) {
    logits(argv[2]);
  } else if (task == "predict" && argc == 5) {
    predict(argv[2], std::stoi(argv[3]), std::stoi(argv[4]));
  } else if (task == "embeddings" && argc == 3) {
    embeddings(argv[2]);
  } else if (task == "image" && argc == 6) {
    image(argv[2], argv[3], std::stoi(argv[4]), std::stoi(argv[5]));
  } else if (task == "quantize" && argc >= 7) {
    quantize(argv[2], argv[3], std::stoi(argv[4]), std::stoi(argv[5]), argv[6],
             {argv + 7, argv + argc});
  } else if (task == "serve" && argc == 3) {
    serve(argv[2]);
  } else {
    require(false, "see tests/llama_oracle.cpp for the arguments");
  }
}
