// From stored tensors to their values.
#pragma once

#include "bitlathe/tensor_data.h"
#include "files/stored/stored_tensor.h"

namespace bitlathe {

/// Whether their types, shapes and bytes are equal.
bool hold_the_same(const StoredTensor& a, const StoredTensor& b);

bool can_decode(DType dtype);

/// Any tensor, decoded as ranges are read. If its type packs values together, each range must be
/// whole rows, or a part of one that starts and ends on blocks. Throws if the type has no decoder.
StoredTensor as_f32(StoredTensor source);

/// Any such tensor as `dtype` would hold it, which must have an encoder. Ranges are whole blocks of
/// both types.
StoredTensor recoded(StoredTensor source, DType dtype);

/// The whole tensor, with its parameters.
TensorData load_stored(const StoredTensor& tensor, const Context& context);

}  // namespace bitlathe
