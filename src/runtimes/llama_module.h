// What the module that holds the llama.cpp adapter offers to the program that loads it.
#pragma once

#include <cstdio>
#include <string_view>

#include "runtimes/llama_model.h"

namespace bitlathe {

struct LlamaModule {
  /// The release of bitlathe that it is a part of. This member is first in every release.
  std::string_view (*version)();
  /// Of `file`, a GGUF model, only the header is read.
  std::unique_ptr<LlamaModel> (*load)(std::FILE* file, const LlamaModel::Options& options,
                                      const Context& context);
};

/// The name under which the module exports its LlamaModule.
inline constexpr const char* kLlamaModuleSymbol = "bitlathe_llama_module";

}  // namespace bitlathe
