#include "files/paths.h"
#include "pipeline/fields.h"
#include "pipeline/language/commands.h"
#include "pipeline/tensor_file_commands.h"

namespace bitlathe {

Report calibrate_file(const CalibrateFileOptions& options, const Context& context) {
  const auto start = std::chrono::steady_clock::now();
  // An ONNX model gives statistics of tensors too.
  const bool is_onnx = !options.inputs.empty() && has_ending(options.inputs[0], ".onnx");
  Report report = options.data.empty() || is_onnx ? calibrate_tensors(options, context)
                                                  : calibrate_language_model(options, context);
  report.summary.push_back(seconds_field(start));
  return report;
}

}  // namespace bitlathe
