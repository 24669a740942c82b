// Stored tensors seen in another order or type. The work is done as ranges are read, and needs
// little more memory than the range.
#pragma once

#include <cstddef>

#include "files/stored/stored_tensor.h"

namespace bitlathe {

/// Within each run of `head_size` rows (or of a vector's values), row 2j is the source's row j, and
/// row 2j + 1 its row j + head_size / 2.
StoredTensor with_paired_rows(StoredTensor source, std::size_t head_size);

/// A matrix of 2-, 4- or 8-byte values, none of whose sizes is 0.
StoredTensor transposed(const StoredTensor& source);

}  // namespace bitlathe
