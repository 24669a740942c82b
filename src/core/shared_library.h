#pragma once

#include <filesystem>
#include <string>

namespace bitlathe {

struct LoadedSymbol {
  const void* address = nullptr;
  /// The system's words for why there is no address.
  std::string failure = {};
};

/// Loads a shared library for good, and looks a symbol up in it. The system searches for `file` as
/// for a library that this program or Python module links: first in its run path.
LoadedSymbol load_symbol(const char* file, const char* symbol);

/// The file of the loaded library that `address` lies in.
std::filesystem::path library_holding(const void* address);

}  // namespace bitlathe
