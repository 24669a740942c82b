// The commands, where they work on tensors alone and not on what a model means by them.
#pragma once

#include <string_view>

#include "bitlathe/commands.h"
#include "files/tensor_file/tensor_file.h"

namespace bitlathe {

/// The tensors of what a user names as INPUT, for reading their values.
TensorFile open_tensors(std::string_view input, const Context& context);

Report quantize_to_tensor_file(const QuantizeFileOptions& options, Container container,
                               const Context& context);
Report dequantize_tensors(const std::string& input, const std::filesystem::path& output,
                          const Context& context);
/// Given data, it goes on to run both as language models.
Report compare_tensors(const CompareFilesOptions& options, const Context& context);
Report calibrate_tensors(const CalibrateFileOptions& options, const Context& context);

}  // namespace bitlathe
