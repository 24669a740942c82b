// Gemma 4's projector: a vision tower, or in gemma4_unified a single layer over larger patches.
#pragma once

#include "models/conversion.h"

namespace bitlathe::families::gemma4 {

void convert_projector(Conversion& c);

}  // namespace bitlathe::families::gemma4
