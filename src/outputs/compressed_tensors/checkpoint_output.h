#pragma once

#include "bitlathe/commands.h"

namespace bitlathe {

/// `quantize` with a folder as its output: a compressed-tensors checkpoint.
Report quantize_to_checkpoint(const QuantizeFileOptions& options, const Context& context);

}  // namespace bitlathe
