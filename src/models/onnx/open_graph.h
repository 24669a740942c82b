#pragma once

#include <string>

#include "models/onnx/model_file.h"

namespace bitlathe::onnx {

/// Per-channel scales came with the first opset, int4 and blocks with the second.
inline constexpr std::int64_t kInt8Opset = 13;
inline constexpr std::int64_t kInt4Opset = 21;

/// From a file, or hf://ORG/NAME/FILE.onnx with any external data beside it.
Model open_model(const std::string& input, const ReadOptions& options, const Context& context);

/// The first kind of node that shows that the model is quantized, or nothing.
std::string quantized_op(const Model& model);

}  // namespace bitlathe::onnx
