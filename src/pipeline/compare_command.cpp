#include "pipeline/fields.h"
#include "pipeline/language/commands.h"
#include "pipeline/tensor_file_commands.h"

namespace bitlathe {

Report compare_files(const CompareFilesOptions& options, const Context& context) {
  const auto start = std::chrono::steady_clock::now();
  Report report = compare_tensors(options, context);
  if (!options.data.empty()) compare_language_models(options, context, report);
  report.summary.push_back(seconds_field(start));
  return report;
}

}  // namespace bitlathe
