#include "commands/dequantize.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include "core/fail.h"
#include "core/parallel.h"
#include "diagnosis/plan_report.h"
#include "engine/execute.h"
#include "models/open_model.h"
#include "outputs/tensor_file/tensor_file_plan.h"
#include "report/fields.h"

namespace bitlathe {
namespace {

std::vector<ErrorMeasures> write_planned(const TensorFilePlan& planned, OutputFile& output,
                                         const Context& context) {
  std::vector<ErrorMeasures> measures;
  try {
    measures = execute(planned.plan, output, context);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::NonFinite) throw;
    fail(error.code(), "{}. If it is meant, as in a mask, --override 'NAME=keep' copies the tensor",
         error.what());
  }
  planned.layout.seal(output);
  throw_if_cancelled(context);
  return measures;
}

}  // namespace

TensorFile open_tensors(std::string_view input, const Context& context) {
  TensorFile file = read_tensor_file(resolve_input(input, context));
  refuse_foreign_codes(file);
  return file;
}

Report quantize_to_tensor_file(const QuantizeFileOptions& options, Container container,
                               const Context& context) {
  const TensorRecipe recipe(options);
  std::optional<OutputFile> output;
  if (!options.dry_run) output.emplace(options.output);
  const TensorFile file = open_tensors(options.input, context);
  refuse_to_replace(file.files, options.output);
  const TensorFilePlan planned = plan_quantized_tensors(file, recipe, container);
  const std::size_t input_bytes = total_size(file.files);
  if (options.dry_run) return report_plan(options, planned.plan, input_bytes, {});
  const std::vector<ErrorMeasures> measures = write_planned(planned, *output, context);
  Report report = report_plan(options, planned.plan, input_bytes, measures);
  if (!options.report.empty()) {
    const TensorFile written = read_tensor_file(output->temporary_path());
    diagnose(outcomes_of(planned.plan, measures, written.tensors), context, report);
  }
  output->commit();
  return report;
}

Report dequantize_tensors(const std::string& input, const std::filesystem::path& output_path,
                          const Context& context) {
  const std::optional<Container> container = container_for(output_path);
  if (!container) {
    fail(ErrorCode::InvalidArgument,
         "the output's ending picks its format, and \"{}\" should end in .safetensors, .npz, .npy "
         "or .gguf",
         output_path.string());
  }
  OutputFile output(output_path);
  const TensorFile file = open_tensors(input, context);
  refuse_to_replace(file.files, output_path);
  const TensorFilePlan planned = plan_dequantized_tensors(file, *container);
  const std::size_t input_bytes = total_size(file.files);
  write_planned(planned, output, context);
  output.commit();

  Table tensors{"tensors", "", {}};
  std::size_t decoded = 0;
  for (const PlannedTensor& tensor : planned.plan.tensors) {
    decoded += tensor.decoded_from ? 1 : 0;
    tensors.rows.push_back(tensor_fields(tensor.source->name, tensor.source->meta.shape(),
                                         tensor.source_type(), tensor.dtype, tensor.bytes));
  }
  Report report = {
      .command = "dequantize",
      .summary = {text_field("input", "input", input),
                  text_field("output", "output", output_path.string()),
                  count_field("decoded", "tensors made f32", decoded),
                  count_field("copied", "tensors copied", tensors.rows.size() - decoded),
                  bytes_field("input_bytes", "input size", input_bytes),
                  bytes_field("output_bytes", "output size", planned.plan.file_size)},
      .tables = {tensors}};
  if (decoded == 0) report.warnings.push_back(fmt::format("{} has no quantized tensors", input));
  return report;
}

}  // namespace bitlathe
