#include <fmt/format.h>

#include "bitlathe/commands.h"
#include "commands/run_command.h"
#include "core/fail.h"
#include "core/parallel.h"
#include "files/io/paths.h"
#include "models/compressed_tensors/checkpoint_config.h"
#include "models/compressed_tensors/folder_files.h"
#include "models/open_tensors.h"
#include "outputs/tensor_file/tensor_file_output.h"
#include "report/fields.h"

namespace bitlathe {
namespace {

Report dequantize_tensors(const std::string& input, const std::filesystem::path& output,
                          const Context& context) {
  const bool to_folder = !container_for(output);
  if (!to_folder) require_writable(output);
  if (to_folder) fetch_companion_files(input, context);
  const TensorFile file = open_tensors(input, context);
  if (to_folder && file.container != Container::Safetensors) {
    fail(ErrorCode::InvalidArgument,
         "\"{}\" names a folder, which is made from a checkpoint; for {}, end the output in "
         ".safetensors, .npz or .gguf",
         output.string(), input);
  }
  refuse_to_replace(file.files, output);
  PlannedFiles planned = plan_dequantized(file, to_folder ? kSafetensorsName : output);
  if (to_folder) {
    const std::filesystem::path source = file.files[0].parent_path() / ".";
    planned.in_folder = true;
    planned.files.front().finish = [source, config = CheckpointConfig(source).with_quantization(
                                                "")](const OutputFile& weights) {
      complete_folder(source, weights.temporary_path().parent_path(), {{"config.json", config}});
    };
  }
  WrittenFiles written = execute(planned, {input, output}, context);
  throw_if_cancelled(context);
  written.commit();

  const Plan& plan = planned.files.front().plan;
  Table tensors{"tensors", "", {}};
  std::size_t decoded = 0;
  for (const PlannedTensor& tensor : plan.tensors) {
    decoded += tensor.decoded_from ? 1 : 0;
    tensors.rows.push_back(tensor_fields(tensor.source->name, tensor.source->meta.shape(),
                                         tensor.source_type(), tensor.dtype, tensor.bytes));
  }
  Report report = {
      .command = "dequantize",
      .summary = {text_field("input", "input", input),
                  text_field("output", "output", output.string()),
                  count_field("decoded", "tensors made f32", decoded),
                  count_field("copied", "tensors copied", tensors.rows.size() - decoded),
                  bytes_field("input_bytes", "input size", planned.input_bytes),
                  bytes_field("output_bytes", "output size", plan.file_size())},
      .tables = list_tables(std::move(tensors))};
  if (to_folder) warn_of_companions(file.files[0].parent_path() / ".", file.files, report.warnings);
  if (decoded == 0) report.warnings.push_back(fmt::format("{} has no quantized tensors", input));
  return report;
}

}  // namespace

Report dequantize_file(const std::string& input, const std::filesystem::path& output,
                       const Context& context) {
  if (has_ending(input, ".onnx")) {
    fail(
        ErrorCode::InvalidArgument,
        "dequantize does not take ONNX models; `compare --data` measures one against its original");
  }
  if (!container_for(output) && !names_a_folder(output)) {
    fail(ErrorCode::InvalidArgument,
         "the output's ending picks its format, and \"{}\" should end in .safetensors, .npz, .npy "
         "or .gguf, or be a folder",
         output.string());
  }
  return run_command([&] { return dequantize_tensors(input, output, context); });
}

}  // namespace bitlathe
