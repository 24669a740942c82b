#include "runtimes/llama_model.h"

#include "bitlathe/version.h"
#include "core/fail.h"
#include "core/shared_library.h"
#include "runtimes/llama_module.h"

namespace bitlathe {
namespace {

constexpr const char* kLlamaModuleFile = "libbitlathe-llama.so";

const LlamaModule& open_llama_module() {
  const LoadedSymbol symbol = load_symbol(kLlamaModuleFile, kLlamaModuleSymbol);
  if (symbol.address == nullptr) {
    fail(ErrorCode::Unsupported,
         "running a language model needs llama.cpp, which this bitlathe cannot load ({}); in its "
         "source folder, ./dev build installs llama.cpp and builds both",
         symbol.failure);
  }
  const auto& adapter = *static_cast<const LlamaModule*>(symbol.address);
  if (adapter.version() != version()) {
    fail(ErrorCode::Unsupported, "{} belongs to bitlathe {}, and this is {}; install both again",
         kLlamaModuleFile, adapter.version(), version());
  }
  return adapter;
}

}  // namespace

std::unique_ptr<LlamaModel> LlamaModel::load(const std::filesystem::path& path, int threads,
                                             const Context& context) {
  static const LlamaModule& adapter = open_llama_module();
  return adapter.load(path, threads, context);
}

}  // namespace bitlathe
