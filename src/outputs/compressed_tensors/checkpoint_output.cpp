#include "outputs/compressed_tensors/checkpoint_output.h"

#include <algorithm>
#include <map>

#include "core/fail.h"
#include "engine/scaled_transcoder.h"
#include "engine/size_allocation.h"
#include "files/io/paths.h"
#include "models/compressed_tensors/folder_files.h"
#include "models/family.h"
#include "models/open_model.h"
#include "models/presets.h"
#include "outputs/compressed_tensors/folder_calibration.h"
#include "outputs/compressed_tensors/folder_layout.h"
#include "outputs/compressed_tensors/folder_size.h"

namespace bitlathe {
namespace {

FolderScheme usual_scheme(const Recipe& recipe) {
  if (!recipe.size.empty()) {
    parse_size(recipe.size, 0);
    if (recipe.scheme.empty() && !recipe.granularity) return find_folder_scheme("w4a16")->scheme;
    fail(ErrorCode::InvalidArgument,
         "--size chooses a folder's widths and groups; leave out --scheme and --granularity");
  }
  if (find_codec(recipe.scheme) == nullptr && find_preset(recipe.scheme) != nullptr) {
    fail(ErrorCode::InvalidArgument,
         "{} is a preset for GGUF output; write a .gguf, or choose a scheme such as w4a16",
         recipe.scheme);
  }
  std::string text = recipe.scheme.empty() ? "int8" : recipe.scheme;
  // As an option, so that it also goes before one in the text.
  if (recipe.granularity && find_folder_scheme(text) == nullptr)
    text += "," + recipe.granularity->name();
  const std::optional<FolderScheme> scheme = FolderScheme::parse(text, recipe.granularity);
  if (!scheme)
    fail(ErrorCode::InvalidArgument, "keep is for --override; name a scheme such as w4a16");
  return *scheme;
}

void require_calibration_for(const std::optional<FolderScheme>& scheme, const Recipe& recipe) {
  if (!scheme || scheme->inputs != FolderScheme::Inputs::Nvfp4 || recipe.calibration) return;
  fail(ErrorCode::InvalidArgument,
       "nvfp4 needs the range of each layer's inputs; give --calibration with a text or auto, or "
       "choose nvfp4a16");
}

/// Matrices that vLLM joins must share what covers a whole tensor: NVFP4's divisor, or FP8's scale.
void share_tensor_scales(const FolderJob& job, Plan& plan, const Context& context) {
  std::vector<std::size_t> indices;
  std::vector<StoredTensor> tensors;
  for (std::size_t i = 0; i < plan.tensors.size(); ++i) {
    const PlannedTensor& tensor = plan.tensors[i];
    if (tensor.scales && (tensor.dtype == DType::NVFP4 ||
                          tensor.scales->rule.scheme.granularity == Granularity::per_tensor())) {
      indices.push_back(i);
      tensors.push_back(*tensor.source);
    }
  }
  const std::vector<float> own = largest_magnitudes(tensors, context);
  std::map<std::string, float> shared;
  const auto of = [&](std::size_t i) -> float& {
    return shared[fused_module(job.modules[i]->name)];
  };
  for (std::size_t i = 0; i < own.size(); ++i) of(indices[i]) = std::max(of(indices[i]), own[i]);
  for (const std::size_t i : indices) plan.tensors[i].scales->rule.largest = of(i);
}

}  // namespace

CheckpointOutput::CheckpointOutput(const Recipe& recipe)
    : recipe_(recipe), scheme_(usual_scheme(recipe)) {
  require_calibration_for(scheme_, recipe);
  for (const Overrides::Rule& rule : recipe.overrides.rules())
    require_calibration_for(FolderScheme::parse(rule.scheme, std::nullopt), recipe);
}

TensorFile CheckpointOutput::open(const Context& context) const {
  TensorFile file = read_tensor_file(resolve_input(recipe_.input, context));
  if (file.container == Container::Gguf) {
    fail(ErrorCode::InvalidArgument,
         "\"{}\" names a folder, which is made from a checkpoint; for {}, end the output in .gguf",
         recipe_.output.string(), recipe_.input);
  }
  if (is_present(file.files[0].parent_path() / "adapter_config.json")) {
    fail(ErrorCode::Unsupported,
         "{} has an adapter beside its weights, which only GGUF output merges; merge it with PEFT "
         "(merge_and_unload), or move adapter_config.json away to quantize the base alone",
         recipe_.input);
  }
  fetch_companion_files(recipe_.input, context);
  return file;
}

std::shared_ptr<FolderJob> CheckpointOutput::plan(TensorFile opened) const {
  auto job = std::make_shared<FolderJob>(recipe_, std::move(opened), scheme_);
  const Json model_type = job->config.model_type();
  if (recipe_.calibration && find_family(model_type.text()) == nullptr) {
    model_type.refuse(ErrorCode::Unsupported,
                      fmt::format("it can be rounded plainly, but --calibration and --size run the "
                                  "model, and so need one of {}",
                                  family_names()));
  }
  if (recipe_.scales_kv_cache) add_cache_scales(*job);
  if (recipe_.smooths) job->file.metadata[std::string(kSmoothedKey)] = "true";
  if (!recipe_.size.empty())
    require_size(recipe_.size, folder_bytes(*job), count_weights(job->file.tensors));
  return job;
}

PlannedFiles CheckpointOutput::calibrate(const std::shared_ptr<FolderJob>& job,
                                         const Context& context) const {
  PlannedFiles planned = {
      .files = {}, .sources = job, .input_bytes = total_size(job->file.files), .in_folder = true};
  Plan plan = {};
  std::map<std::size_t, float> largest_inputs;
  try {
    std::optional<FolderCalibration> calibration;
    // Only --size needs measurements for its plan.
    if (recipe_.calibration && (!recipe_.dry_run || !recipe_.size.empty()))
      calibration.emplace(*job, planned, context);
    plan = job->plan();
    if (!recipe_.dry_run) share_tensor_scales(*job, plan, context);
    if (!recipe_.dry_run && calibration) largest_inputs = calibration->round(plan);
  } catch (const Error& error) {
    if (planned.work) planned.work->rethrow(error);
    throw;
  }
  plan.scheme = !recipe_.size.empty()                           ? "size"
                : find_folder_scheme(recipe_.scheme) != nullptr ? scheme_.name()
                                                                : scheme_.weights.name();

  std::map<std::string, std::string> texts = {{"config.json", job->config_text()}};
  if (std::string index = lay_out_folder(*job, largest_inputs, plan); !index.empty())
    texts[std::string(kSafetensorsIndexName)] = std::move(index);
  warn_of_large_parts(recipe_.part_bytes, plan);
  warn_of_companions(job->folder, job->file.files, plan.warnings);
  const auto finish = [from = job->folder, texts](const OutputFile& weights) {
    complete_folder(from, weights.temporary_path().parent_path(), texts);
  };
  planned.files.push_back({kSafetensorsName, std::move(plan), finish});
  return planned;
}

}  // namespace bitlathe
