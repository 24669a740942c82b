// What an ONNX file may claim, judged before memory is set aside for the claim.
#pragma once

#include "files/io/input_file.h"

namespace onnx {
class ModelProto;
}

namespace bitlathe::onnx {

/// Counts the file's messages and strings without parsing it: each takes two bytes there, and
/// hundreds in memory. A damaged file passes, and is left to the parser.
void check_field_count(const InputFile& file);

/// Judges the size that the graph would have with every call of a function replaced by its body.
void check_inlined_size(const ::onnx::ModelProto& model, const std::filesystem::path& path);

}  // namespace bitlathe::onnx
