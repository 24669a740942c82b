// libFuzzer's entry points. BITLATHE_FUZZ_TARGET picks the target. Whatever a target is given, it
// must return or throw Error, in little time and memory.
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <map>

#include "bitlathe/commands.h"
#include "bitlathe/files.h"
#include "calibrate/text_file.h"
#include "calibrate/work_folder.h"
#include "core/memory.h"
#include "core/text.h"
#include "engine/size_allocation.h"
#include "files/hub/hub.h"
#include "files/stored/decoded.h"
#include "files/tensor_file/tensor_file.h"
#include "models/checkpoint.h"
#include "models/imatrix.h"
#include "models/onnx/model_file.h"
#include "models/tokenizers/tokenizer.h"

namespace bitlathe {
namespace {

namespace fs = std::filesystem;

const Context one_thread({.threads = 1});
const fs::path scratch =
    fs::temp_directory_path() / ("bitlathe-fuzz-" + std::to_string(::getpid()));

template <class Action>
void attempt(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    if (printable(error.what()).empty()) std::abort();
  }
}

fs::path write_file(std::string_view name, std::string_view bytes) {
  fs::path path = scratch / name;
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

/// Several files in one input, each after "\n==> NAME\n".
void write_files(std::string_view bytes) {
  constexpr std::string_view kMark = "\n==> ";
  for (std::size_t at = bytes.find(kMark); at != std::string_view::npos;) {
    const std::size_t start = at + kMark.size();
    at = bytes.find(kMark, start);
    const std::string_view part = bytes.substr(start, at - start);
    const std::string_view name = part.substr(0, part.find('\n'));
    const bool is_plain =
        name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789._-") == name.npos;
    if (is_plain && name.size() < part.size()) write_file(name, part.substr(name.size() + 1));
  }
}

void render(const Report& report) {
  if (report.to_json().empty() || report.to_text().empty()) std::abort();
}

void quantize_to(const fs::path& input, std::string_view output, const std::string& scheme) {
  attempt([&] {
    render(quantize_file({.input = input,
                          .output = scratch / output,
                          .scheme = scheme,
                          .report = scratch / "page.html"},
                         one_thread));
  });
}

void read_tensors(const fs::path& path) {
  render(inspect_file(path, one_thread));
  attempt([&] { load_tensors(path, one_thread); });
  attempt([&] { render(dequantize_file(path, scratch / "floats.safetensors", one_thread)); });
}

void fuzz_gguf(std::string_view bytes) {
  const fs::path path = write_file("model.gguf", bytes);
  read_tensors(path);
  quantize_to(path, "out.gguf", "q4_k_m");
}

void fuzz_safetensors(std::string_view bytes) {
  const fs::path path = write_file("model.safetensors", bytes);
  read_tensors(path);
  quantize_to(path, "out.safetensors", "int4");
  for (const auto& [name, data] : load_statistics(path)) {
    for (const char* method : {"minmax", "percentile", "stddev", "entropy", "mse"})
      (void)data.params(RangeMethod::parse(method), {DType::QUInt4});
    (void)data.histogram();
    CalibrationData merged = data;
    merged.merge(data);
    merged.update(std::vector<float>{-1, 0, 1e-3F, 5}, one_thread);
  }
}

void fuzz_numpy(std::string_view bytes) {
  const fs::path path = write_file("arrays.npz", bytes);
  read_tensors(path);
  quantize_to(path, "out.npz", "int8");
}

void fuzz_imatrix(std::string_view bytes) {
  const Imatrix imatrix = Imatrix::read(write_file("imatrix", bytes));
  GgufMetadata metadata;
  imatrix.describe_in(metadata);
  for (const Shape& shape : {Shape{4, 8}, Shape{2, 4, 8}}) {
    attempt([&] {
      const StoredTensor tensor = {
          "blk.0.ffn_up.weight", TensorMeta::from_shape(shape, DType::F32), {}};
      const auto is_usable = [](float value) { return value >= 0 && value <= 3.5e38; };
      if (!std::ranges::all_of(imatrix.for_tensor(tensor), is_usable)) std::abort();
    });
  }
}

/// Everything that reads the checkpoint in the scratch folder.
void read_checkpoint() {
  quantize_to(scratch, "out.gguf", "q8_0");
  fs::remove(scratch / "out.gguf");
  const fs::path folder = fs::path(scratch) += "-out";
  attempt([&] { render(quantize_file({.input = scratch, .output = folder}, one_thread)); });
  fs::remove_all(folder);
}

void fuzz_checkpoint(std::string_view bytes) {
  write_files(bytes);
  read_checkpoint();
}

void fuzz_packed(std::string_view bytes) {
  fuzz_checkpoint(bytes);
  attempt([&] { render(inspect_file(scratch, one_thread)); });
  render(dequantize_file(scratch, scratch / "floats.safetensors", one_thread));
}

/// The first line names a folder of BITLATHE_FUZZ_CHECKPOINTS, and the rest replaces its config.
/// The weights would take up the whole input, and nearly all the mutations.
void fuzz_config(std::string_view bytes) {
  static const char* const checkpoints = std::getenv("BITLATHE_FUZZ_CHECKPOINTS");
  const std::string_view name = bytes.substr(0, bytes.find('\n'));
  for (const fs::directory_entry& folder : fs::directory_iterator(checkpoints)) {
    if (folder.path().filename() != name) continue;
    write_file("config.json", bytes.substr(name.size()));
    for (const fs::path& file : fs::directory_iterator(folder)) {
      if (file.filename() != "config.json") fs::create_symlink(file, scratch / file.filename());
    }
    attempt([&] {
      render(quantize_file({.input = scratch,
                            .output = scratch / "out.gguf",
                            .scheme = "f16",
                            .dry_run = true,
                            .mmproj = scratch / "projector.gguf"},
                           one_thread));
    });
    quantize_to(scratch, "out.gguf", "f16");
  }
}

void fuzz_text(std::string_view bytes) {
  for (const char* name : {"text.txt", "text.jsonl"}) {
    for (const std::size_t wanted : {100, 100'000})
      attempt([&] { read_text_file(write_file(name, bytes), wanted); });
  }
}

/// The input is laid over a saved piece, and also stands in for the folder's own mark. A piece must
/// then be missing, or as it was saved.
void fuzz_work(std::string_view bytes) {
  const std::vector<char> saved(100, 'a');
  fs::path folder;
  {
    const WorkFolder work(scratch / "out.gguf", 1, WorkFolder::Use::Own);
    work.save("piece", saved);
    folder = work.path();
  }
  std::fstream(folder / "piece", std::ios::in | std::ios::out | std::ios::binary) << bytes;
  if (bytes.starts_with('f')) std::ofstream(folder / "fingerprint", std::ios::binary) << bytes;
  if (bytes.starts_with('t')) fs::resize_file(folder / "piece", bytes.size());
  const WorkFolder work(scratch / "out.gguf", 1, WorkFolder::Use::Own);
  if (work.load<char>("piece").value_or(saved) != saved) std::abort();
}

void fuzz_tokenizer(std::string_view bytes) {
  write_files(bytes);
  write_file("config.json", R"({"model_type": "llama", "vocab_size": 300, "eos_token_id": 0})");
  GgufModel model;
  describe_tokenizer(ModelConfig(scratch), model);
  lay_out_gguf(model.metadata, {});
}

/// What is parsed must survive being printed and parsed again.
template <class Option>
void parse_option(std::string_view text) {
  std::optional<Option> option;
  attempt([&] { option = Option::parse(text); });
  if (!option) return;
  try {
    if (Option::parse(option->name()) == *option) return;
  } catch (const Error& error) {
    std::cerr << error.what() << '\n';
  }
  std::abort();
}

void fuzz_options(std::string_view text) {
  parse_option<Scheme>(text);
  parse_option<Granularity>(text);
  parse_option<RangeMethod>(text);
  attempt([&] { HubAddress::parse(text); });
  attempt([&] { parse_bytes(text, "--max-memory"); });
  attempt([&] { parse_size(text, 0); });
}

void fuzz_onnx(std::string_view bytes) {
  write_file("weights.data", std::string(4096, '\1'));
  const fs::path path = write_file("model.onnx", bytes);
  render(inspect_file(path, one_thread));
  onnx::image_of(onnx::read_model(path));
}

const std::map<std::string_view, void (*)(std::string_view)> targets = {
    {"adapter", fuzz_checkpoint}, {"checkpoint", fuzz_checkpoint},
    {"config", fuzz_config},      {"gguf", fuzz_gguf},
    {"imatrix", fuzz_imatrix},    {"numpy", fuzz_numpy},
    {"onnx", fuzz_onnx},          {"options", fuzz_options},
    {"packed", fuzz_packed},      {"safetensors", fuzz_safetensors},
    {"text", fuzz_text},          {"tokenizer", fuzz_tokenizer},
    {"work", fuzz_work}};

}  // namespace
}  // namespace bitlathe

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace bitlathe;
  static const char* const name = std::getenv("BITLATHE_FUZZ_TARGET");
  static const auto target = targets.at(name != nullptr ? name : "");
  fs::create_directory(scratch);
  attempt([&] { target({reinterpret_cast<const char*>(data), size}); });
  fs::remove_all(scratch);
  return 0;
}
