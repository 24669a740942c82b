#pragma once

#include "files/tensor_file/tensor_file.h"
#include "models/open_model.h"

namespace bitlathe {

/// The tensors of what a user names as INPUT, for reading their values.
inline TensorFile open_tensors(std::string_view input, const Context& context) {
  TensorFile file = read_tensor_file(resolve_input(input, context));
  refuse_foreign_codes(file);
  return file;
}

}  // namespace bitlathe
