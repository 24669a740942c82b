#pragma once

#include "files/stored/stored_tensor.h"

namespace bitlathe {

/// The row-major form of a tensor whose reader gives the first index fastest. A range takes little
/// more memory than itself, whatever the shape.
StoredTensor from_column_major(StoredTensor source);

}  // namespace bitlathe
