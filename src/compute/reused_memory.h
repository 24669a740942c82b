#pragma once

#include "bitlathe/tensor_data.h"

namespace bitlathe {

/// As TensorData::uninitialized, but its memory later serves another such tensor. A model asks for
/// the same sizes on every run, and fresh pages cost about as much as a layer's arithmetic.
TensorData reused_tensor(Shape shape, DType dtype);

}  // namespace bitlathe
