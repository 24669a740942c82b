#include "core/shared_library.h"

#include <dlfcn.h>

namespace bitlathe {

LoadedSymbol load_symbol(const char* file, const char* symbol) {
  // Binding everything now turns a missing function into a message, not an abort at its first call.
  void* library = ::dlopen(file, RTLD_NOW | RTLD_LOCAL);
  const void* address = library != nullptr ? ::dlsym(library, symbol) : nullptr;
  if (address != nullptr) return {address};
  const char* failure = ::dlerror();  // NOLINT(concurrency-mt-unsafe): each thread has its own.
  return {nullptr, failure != nullptr ? failure : file};
}

std::filesystem::path library_holding(const void* address) {
  Dl_info found = {};
  return ::dladdr(address, &found) != 0 ? found.dli_fname : "";
}

}  // namespace bitlathe
