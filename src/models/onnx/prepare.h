#pragma once

#include "bitlathe/context.h"
#include "models/onnx/graph.h"

namespace bitlathe::onnx {

/// Rewrites a model into one that computes the same, with its layers in the forms that quantize:
/// - what depends on constants alone is a constant, and Identity and Dropout are gone;
/// - batch norms, and scales and shifts by channel, are part of the Conv or Gemm before them;
/// - a MatMul and its bias are a Gemm, if the input is a matrix or has a fixed shape;
/// - a Gemm with constant weights has them as [inputs, outputs], and no alpha or beta.
void prepare(Model& model, const Context& context);

}  // namespace bitlathe::onnx
