#pragma once

#include "files/gguf/gguf.h"

namespace bitlathe {

/// Sets general.size_label, such as "135M" or "8.0B". With experts it is such as "8x7.2B": their
/// number, and the size that the model would have with one.
void describe_size(GgufModel& model);

}  // namespace bitlathe
