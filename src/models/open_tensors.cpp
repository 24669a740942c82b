#include "models/open_tensors.h"

#include "models/sources/packed_weights.h"

namespace bitlathe {

void unpack_checkpoint(TensorFile& file) {
  if (file.container != Container::Safetensors) return;
  const auto format = read_compressed_tensors_format(file.files[0].parent_path() / ".");
  if (!format) return;
  // They are for those who quantize the values again.
  std::vector<std::string> warnings;
  std::vector<StoredTensor> tensors = file.tensors;
  unpack_weights(*format, tensors, warnings);
  file.tensors = std::move(tensors);
}

TensorFile open_tensors(std::string_view input, const Context& context) {
  TensorFile file = read_tensor_file(resolve_input(input, context));
  unpack_checkpoint(file);
  refuse_foreign_codes(file);
  return file;
}

}  // namespace bitlathe
