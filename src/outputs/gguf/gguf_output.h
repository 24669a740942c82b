#pragma once

#include "bitlathe/commands.h"

namespace bitlathe {

/// quantize_file for GGUF output.
Report quantize_to_gguf(const QuantizeFileOptions& options, const Context& context);

}  // namespace bitlathe
