#include "files/paths.h"
#include "pipeline/fields.h"
#include "pipeline/language/commands.h"
#include "pipeline/onnx/commands.h"
#include "pipeline/tensor_file_commands.h"

namespace bitlathe {

Report compare_files(const CompareFilesOptions& options, const Context& context) {
  const auto start = std::chrono::steady_clock::now();
  const bool is_onnx =
      has_ending(options.original, ".onnx") || has_ending(options.quantized, ".onnx");
  Report report =
      is_onnx ? onnx::compare_models(options, context) : compare_tensors(options, context);
  if (!is_onnx && !options.data.empty()) compare_language_models(options, context, report);
  report.summary.push_back(seconds_field(start));
  return report;
}

}  // namespace bitlathe
