#pragma once

#include "models/onnx/graph.h"

namespace bitlathe::onnx {

/// After the model's opset was raised to `opset`: mends the nodes whose operators changed their
/// meaning on the way, which the ONNX library's converter overlooks.
void keep_old_meanings(Model& model, std::int64_t opset);

}  // namespace bitlathe::onnx
