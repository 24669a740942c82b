// From the codes and scales of a quantized checkpoint to the tensors of a plain one.
#pragma once

#include <string>
#include <vector>

#include "files/stored/stored_tensor.h"
#include "models/sources/source_format.h"

namespace bitlathe {

/// Each weight becomes an F32 view under its usual name. Scales for activations and the KV cache
/// are no longer listed.
///
/// MXFP4 that is stored as NAME_blocks and NAME_scales keeps its codes: it becomes NAME.weight, in
/// GGUF's blocks. Like any other .weight, and unlike a float NAME, it has a row for each output.
void unpack_weights(const SourceFormat& format, std::vector<StoredTensor>& tensors,
                    std::vector<std::string>& warnings);

}  // namespace bitlathe
