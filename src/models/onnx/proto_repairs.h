// Brings a model that ONNX Runtime runs into the form that the ONNX library wants. These throw the
// library's own exceptions.
#pragma once

#include <cstdint>

namespace onnx {
class GraphProto;
class ModelProto;
}  // namespace onnx

namespace bitlathe::onnx {

/// Into an order in which they can run, and otherwise as they are.
void sort_nodes(::onnx::GraphProto& graph);

/// Whether it passes the checker. Throws if a standard node does not have its operator's form.
bool check_nodes(const ::onnx::ModelProto& model, std::int64_t opset);

/// Operators that are not standard in opset `from` are left alone.
void raise_opset(::onnx::ModelProto& model, std::int64_t from, std::int64_t to);

/// Declares every value of a TensorProto.DataType to be f32, but for the model's inputs and
/// outputs, which get a Cast. The tensors are the caller's to convert.
void compute_in_f32(::onnx::GraphProto& graph, int type);

}  // namespace bitlathe::onnx
