#include "models/open_model.h"

namespace bitlathe {

std::filesystem::path resolve_input(std::string_view input, const Context& /*context*/) {
  return input;
}

GgufModel open_language_model(std::string_view input, const Context& context) {
  return read_gguf(resolve_input(input, context));
}

}  // namespace bitlathe
