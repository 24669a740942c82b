#include <chrono>

#include "bitlathe/commands.h"
#include "core/fail.h"
#include "files/output_folder.h"
#include "files/paths.h"
#include "pipeline/checkpoint_output.h"
#include "pipeline/fields.h"
#include "pipeline/gguf_quantize.h"
#include "pipeline/onnx/commands.h"
#include "pipeline/tensor_file_commands.h"

namespace bitlathe {

Report quantize_file(const QuantizeFileOptions& options, const Context& context) {
  const auto start = std::chrono::steady_clock::now();
  if (has_ending(options.output, ".onnx")) {
    Report report = onnx::quantize_model(options, context);
    report.summary.push_back(seconds_field(start));
    return report;
  }
  if (has_ending(options.input, ".onnx") || options.max_error || !options.range.empty() ||
      !options.validation.empty()) {
    fail(ErrorCode::InvalidArgument,
         "an ONNX model, --max-error, --range and --validation need an output that ends in .onnx");
  }
  const std::optional<Container> container = container_for(options.output);
  if (!container && !names_a_folder(options.output)) {
    fail(ErrorCode::InvalidArgument,
         "the output's ending picks its format, and \"{}\" should end in .gguf, .onnx, "
         ".safetensors, .npz or .npy, or be a folder",
         options.output.string());
  }
  if (container == Container::Gguf && !options.granularity.empty()) {
    fail(ErrorCode::InvalidArgument, "GGUF's types fix their own blocks; leave out --granularity");
  }
  Report report = !container ? quantize_to_checkpoint(options, context)
                  : container == Container::Gguf
                      ? quantize_to_gguf(options, context)
                      : quantize_to_tensor_file(options, *container, context);
  report.summary.push_back(seconds_field(start));
  return report;
}

}  // namespace bitlathe
