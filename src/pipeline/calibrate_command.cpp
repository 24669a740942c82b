#include "pipeline/fields.h"
#include "pipeline/tensor_file_commands.h"

namespace bitlathe {

Report calibrate_file(const CalibrateFileOptions& options, const Context& context) {
  const auto start = std::chrono::steady_clock::now();
  Report report = calibrate_tensors(options, context);
  report.summary.push_back(seconds_field(start));
  return report;
}

}  // namespace bitlathe
