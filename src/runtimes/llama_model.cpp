#include "runtimes/llama_model.h"

#include "bitlathe/version.h"
#include "core/fail.h"
#include "core/shared_library.h"
#include "files/io/hollow_file.h"
#include "runtimes/installation.h"
#include "runtimes/llama_module.h"

namespace bitlathe {
namespace {

constexpr const char* kLlamaModuleFile = "libbitlathe-llama.so";

const LlamaModule& open_llama_module() {
  const LoadedSymbol symbol = load_symbol(kLlamaModuleFile, kLlamaModuleSymbol);
  if (symbol.address == nullptr) {
    fail(ErrorCode::Unsupported,
         "running a language model needs llama.cpp, which this bitlathe cannot load ({}); {}",
         symbol.failure, kInstallAgain);
  }
  const auto& adapter = *static_cast<const LlamaModule*>(symbol.address);
  if (adapter.version() != version()) {
    fail(ErrorCode::Unsupported, "{} belongs to bitlathe {}, and this is {}; {}", kLlamaModuleFile,
         adapter.version(), version(), kInstallAgain);
  }
  return adapter;
}

/// llama.cpp builds the graphs of these models from values in their tensors, which it is not shown.
void require_graph_from_header(const GgufModel& model) {
  const auto refuse = [](std::string_view what) {
    fail(ErrorCode::Unsupported,
         "bitlathe cannot run a model that has \"{}\"; quantizing it without calibration does not "
         "need to",
         what);
  };
  for (const GgufEntry& entry : model.metadata.entries()) {
    if (entry.key.starts_with("prism.hadamard.")) refuse(entry.key);
  }
  for (const StoredTensor& tensor : model.tensors) {
    if (tensor.name == "per_layer_token_embd.scale") refuse(tensor.name);
  }
}

}  // namespace

std::unique_ptr<LlamaModel> LlamaModel::load(const GgufModel& model, const Options& options,
                                             const Context& context) {
  static const LlamaModule& adapter = open_llama_module();
  require_graph_from_header(model);
  const FileLayout layout = lay_out_gguf(model.metadata, model.tensors);
  return adapter.load(hollow_file(layout.header, layout.file_size).get(), options, context);
}

}  // namespace bitlathe
