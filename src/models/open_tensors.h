#pragma once

#include "files/tensor_file/tensor_file.h"
#include "models/open_model.h"

namespace bitlathe {

/// In a compressed-tensors checkpoint, makes each weight's codes and scales one view of its values.
void unpack_checkpoint(TensorFile& file);

/// The tensors of what a user names as INPUT, for reading their values.
TensorFile open_tensors(std::string_view input, const Context& context);

}  // namespace bitlathe
