// The commands, for ONNX models. A build without ONNX has them fail and say so.
#pragma once

#include "bitlathe/commands.h"
#include "bitlathe/files.h"
#include "outputs/recipe.h"

namespace bitlathe::onnx {

Report quantize_model(const Recipe& recipe, const Context& context);
Report inspect_model(const std::string& input, const Context& context);
Report compare_models(const CompareFilesOptions& options, const Context& context);
/// Of each value that static int8 needs a range for.
NamedStatistics gather_statistics(const CalibrateFileOptions& options, const Context& context);

}  // namespace bitlathe::onnx
