// What the module that holds the llama.cpp adapter offers to the program that loads it.
#pragma once

#include <string_view>

#include "runtimes/llama_model.h"

namespace bitlathe {

struct LlamaModule {
  /// The release of bitlathe that it is a part of. This member is first in every release.
  std::string_view (*version)();
  decltype(&LlamaModel::load) load;
};

/// The name under which the module exports its LlamaModule.
inline constexpr const char* kLlamaModuleSymbol = "bitlathe_llama_module";

}  // namespace bitlathe
