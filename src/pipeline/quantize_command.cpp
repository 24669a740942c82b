#include <chrono>

#include "bitlathe/commands.h"
#include "core/fail.h"
#include "core/text.h"
#include "pipeline/gguf_quantize.h"

namespace bitlathe {

Report quantize_file(const QuantizeFileOptions& options, const Context& context) {
  const auto start = std::chrono::steady_clock::now();
  if (lower_case(options.output.extension().string()) != ".gguf") {
    fail(ErrorCode::InvalidArgument,
         "the output's ending picks its format, and \"{}\" should end in .gguf",
         options.output.string());
  }
  Report report = quantize_to_gguf(options, context);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  report.summary.push_back({"seconds", "time", elapsed.count(), Unit::Seconds});
  return report;
}

}  // namespace bitlathe
