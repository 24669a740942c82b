// Hands each command that reads values to the code for its kind of model.
#include "bitlathe/commands.h"

#include "commands/dequantize.h"
#include "commands/onnx/graph_commands.h"
#include "commands/run_command.h"
#include "commands/text_run.h"
#include "core/fail.h"
#include "files/io/output_folder.h"
#include "files/io/paths.h"
#include "outputs/compressed_tensors/checkpoint_output.h"
#include "outputs/gguf/gguf_output.h"

namespace bitlathe {
namespace {

bool is_onnx(const std::filesystem::path& path) { return has_ending(path, ".onnx"); }

void check_tokens(std::size_t tokens, bool runs_on_text) {
  if (tokens == 0 || runs_on_text) return;
  fail(ErrorCode::InvalidArgument,
       "--tokens counts the text that --data gives a language model; leave it out");
}

Report quantize_by_output(const QuantizeFileOptions& options, const Context& context) {
  if (is_onnx(options.output)) return onnx::quantize_model(options, context);
  if (is_onnx(options.input) || options.max_error || !options.range.empty() ||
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
  if (!container) return quantize_to_checkpoint(options, context);
  if (container != Container::Gguf) return quantize_to_tensor_file(options, *container, context);
  if (!options.granularity.empty()) {
    fail(ErrorCode::InvalidArgument, "GGUF's types fix their own blocks; leave out --granularity");
  }
  return quantize_to_gguf(options, context);
}

}  // namespace

Report quantize_file(const QuantizeFileOptions& options, const Context& context) {
  if (options.dry_run && !options.report.empty())
    fail(ErrorCode::InvalidArgument, "a dry run writes nothing; leave out --report or --dry-run");
  return run_command([&] { return quantize_by_output(options, context); },
                     {options.report, {options.input, options.imatrix, options.calibration}});
}

Report dequantize_file(const std::string& input, const std::filesystem::path& output,
                       const Context& context) {
  if (is_onnx(input)) {
    fail(
        ErrorCode::InvalidArgument,
        "dequantize does not take ONNX models; `compare --data` measures one against its original");
  }
  return run_command([&] { return dequantize_tensors(input, output, context); });
}

Report compare_files(const CompareFilesOptions& options, const Context& context) {
  const bool has_onnx = is_onnx(options.original) || is_onnx(options.quantized);
  check_tokens(options.tokens, !has_onnx && !options.data.empty());
  const auto compare = has_onnx ? onnx::compare_models : compare_tensors;
  return run_command([&] { return compare(options, context); },
                     {options.report, {options.original, options.quantized, options.data}});
}

Report calibrate_file(const CalibrateFileOptions& options, const Context& context) {
  // An ONNX model gives statistics of tensors too.
  const bool runs_on_text =
      !options.data.empty() && (options.inputs.empty() || !is_onnx(options.inputs[0]));
  check_tokens(options.tokens, runs_on_text);
  const auto calibrate = runs_on_text ? calibrate_language_model : calibrate_tensors;
  return run_command([&] { return calibrate(options, context); });
}

}  // namespace bitlathe
