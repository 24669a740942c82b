#include "commands/command_line.h"
#include "commands/driver.h"
#include "commands/onnx/graph_commands.h"
#include "commands/options.h"
#include "commands/run_command.h"
#include "core/fail.h"
#include "outputs/compressed_tensors/checkpoint_output.h"
#include "outputs/gguf/gguf_output.h"
#include "outputs/tensor_file/tensor_file_output.h"

namespace bitlathe {
namespace {

/// `inputs`, and the files that are read beside the model.
std::vector<std::filesystem::path> with_side_inputs(const Recipe& recipe,
                                                    std::vector<std::filesystem::path> inputs) {
  inputs.push_back(recipe.imatrix);
  if (recipe.calibration)
    inputs.insert(inputs.end(), recipe.calibration->data.begin(), recipe.calibration->data.end());
  std::erase(inputs, "");
  return inputs;
}

}  // namespace

void check_destination(const Recipe& recipe, std::vector<std::filesystem::path> inputs) {
  inputs = with_side_inputs(recipe, std::move(inputs));
  if (recipe.kind != ToCheckpoint) {
    std::vector<std::filesystem::path> files = {recipe.projector};
    if (recipe.rungs.empty()) files.push_back(recipe.output);
    for (const Rung& rung : recipe.rungs) files.push_back(rung.output);
    for (const std::filesystem::path& file : files) {
      refuse_to_replace(inputs, file);
      if (!recipe.dry_run && !file.empty()) require_writable(file);
    }
  } else if (!recipe.dry_run) {
    open_output_folder(recipe)->refuse_to_replace(inputs);
  }
}

Report quantize_file(const QuantizeFileOptions& options, const Context& context) {
  const Recipe recipe = recipe_for(options);
  const OutputKind kind = recipe.kind;
  // Text that cannot be read shows before a long download, and in a dry run.
  if (kind != ToOnnx && recipe.calibration) check_text_files(*recipe.calibration);
  const auto quantize = kind == ToGguf         ? drive<GgufOutput>
                        : kind == ToTensorFile ? drive<TensorFileOutput>
                        : kind == ToCheckpoint ? drive<CheckpointOutput>
                                               : onnx::quantize_model;
  return run_command(
      [&] { return quantize(recipe, context); },
      {options.report, with_side_inputs(recipe, {options.input}), command_line(options)});
}

void quantize_part(const QuantizeFileOptions& options, const std::string& part,
                   const Context& context) {
  const Recipe recipe = recipe_for(options);
  if (recipe.kind != ToGguf || !recipe.calibration)
    fail(ErrorCode::InvalidArgument, "only a calibrated GGUF file is made in parts");
  const GgufOutput output(recipe);
  output.calibrate_part(output.plan(output.open(context)), part, context);
}

}  // namespace bitlathe
