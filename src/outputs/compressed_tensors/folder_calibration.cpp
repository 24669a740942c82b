#include "outputs/compressed_tensors/folder_calibration.h"

#include <algorithm>
#include <array>
#include <set>

#include "calibrate/scaled_pass.h"
#include "codecs/small_floats.h"
#include "core/text.h"
#include "files/io/disk_space.h"
#include "models/views.h"
#include "outputs/compressed_tensors/folder_size.h"
#include "report/fields.h"

namespace bitlathe {
namespace {

constexpr std::string_view kKeyScale = ".k_scale";
constexpr std::string_view kValueScale = ".v_scale";

StoredTensor cache_scale(const std::string& name, float largest, DType dtype) {
  StoredTensor scale = rounded_to(constant({std::max(largest / kE4M3.largest, 0x1p-14F)}), dtype);
  scale.name = name;
  return scale;
}

Workload folder_workload(const FolderJob& job, const CheckpointTrace& trace) {
  const std::size_t bytes = expected_folder_bytes(job);
  Workload workload = {
      .weights = {},
      .rounded_bytes = bytes,
      .output_bytes = bytes,
      .measures_costs = !job.recipe.size.empty(),
      .locates_loss = job.recipe.locates_loss,
      .smooths = job.recipe.smooths,
      .limit_smoothing = std::bind_front(&CheckpointTrace::limit_smoothing, &trace)};
  std::set<std::string> weights;
  for (const SchemeUnit& unit : job.units) {
    for (const std::size_t tensor : unit.tensors) {
      if (const MatrixPlace* place = trace.place(tensor)) weights.insert(place->weight);
    }
  }
  workload.weights.assign(weights.begin(), weights.end());
  return workload;
}

/// Without a last slash, so that work lies beside it.
std::filesystem::path named_folder(const std::filesystem::path& output) {
  const std::filesystem::path normal = std::filesystem::absolute(output).lexically_normal();
  return normal.has_filename() ? normal : normal.parent_path();
}

}  // namespace

void add_cache_scales(FolderJob& job) {
  const std::size_t count = job.modules.size();
  for (std::size_t i = 0; i < count; ++i) {
    const std::optional<FolderModule> module = job.modules[i];
    if (module && module->name.ends_with(".kv_b_proj")) {
      job.config.model_type().refuse(
          ErrorCode::Unsupported,
          "loaders differ in what its latent attention keeps, so leave out --kv-cache");
    }
    const auto attention =
        module && module->tower.empty() ? attention_of(module->name) : std::nullopt;
    if (!attention) continue;
    const DType dtype = job.config.loaded_type(job.file.tensors[i].meta.dtype());
    for (const std::string_view ending : {kKeyScale, kValueScale}) {
      job.file.tensors.push_back(cache_scale(std::string(*attention).append(ending), 1, dtype));
      job.modules.emplace_back();
    }
  }
  if (job.modules.size() == count)
    job.config.model_type().refuse(ErrorCode::Unsupported, "it has no cache; leave out --kv-cache");
}

FolderCalibration::FolderCalibration(FolderJob& job, PlannedFiles& planned, const Context& context)
    : job_(job), planned_(planned) {
  const Recipe& recipe = job.recipe;
  // The scales for caches come last, and are no part of the model that runs.
  std::vector<StoredTensor> tensors = job.file.tensors;
  while (tensors.back().name.ends_with(kKeyScale) || tensors.back().name.ends_with(kValueScale))
    tensors.pop_back();
  trace_ = std::make_shared<const CheckpointTrace>(job.folder, std::move(tensors));
  planned.keep_alive(trace_);
  if (recipe.smooths) require_smoothable(trace_->model());

  const CalibrationRecipe& wanted = *recipe.calibration;
  const TextSource source(wanted);
  const Workload workload = folder_workload(job, *trace_);
  const std::filesystem::path output = named_folder(recipe.output);
  if (!recipe.dry_run) {
    const std::size_t bytes = workload.output_bytes + workload.rounded_bytes;
    require_disk_space(std::array{DiskNeed{
        output, bytes - std::min(workload.rounded_bytes, WorkFolder::bytes_kept_for(output))}});
  }
  planned.work = open_work(output, model_checksum(trace_->model(), context), source, wanted,
                           recipe.smooths ? "smoothed folder" : "folder", recipe.dry_run);
  calibration_ = std::make_shared<const Calibration>(
      start_calibration(trace_->model(), wanted, &source, workload, planned.work, context));

  if (const auto& smoothed = calibration_->smoothed) {
    trace_->smooth(smoothed->exponents, job.file.tensors);
    planned.fields = {
        count_field("smoothed_channels", "channels smoothed", smoothed->scaled_channels)};
  }
  if (workload.measures_costs) fit_folder_to_size(job, *trace_, *calibration_);
  // The scale of such inputs is known only where they are seen.
  for (SchemeUnit& unit : job.units) {
    const auto is_unseen = [&](std::size_t tensor) { return trace_->place(tensor) == nullptr; };
    if (unit.scheme && unit.scheme->inputs == FolderScheme::Inputs::Nvfp4 &&
        std::ranges::any_of(unit.tensors, is_unseen)) {
      unit.scheme->inputs = FolderScheme::Inputs::Float;
      unit.reason = "its inputs are not seen, and stay float";
    }
  }
}

std::map<std::size_t, float> FolderCalibration::round(Plan& plan) {
  std::vector<ScaledJob> jobs;
  for (std::size_t i = 0; i < plan.tensors.size(); ++i) {
    if (plan.tensors[i].scales) jobs.push_back({&plan.tensors[i], trace_->place(i)});
  }
  const RoundingSummary summary = round_scaled_tensors(jobs, *calibration_, plan.warnings);
  if (job_.recipe.scales_kv_cache) set_cache_scales();
  planned_.evaluate =
      evaluator_for(calibration_, summary.fields(*calibration_, !job_.recipe.size.empty()));

  // One that no text runs, as in a layer that drafts tokens, gets the widest range of any.
  const float widest = std::ranges::max(jobs, {}, &ScaledJob::largest_input).largest_input;
  std::map<std::size_t, float> largest;
  for (const ScaledJob& job : jobs) {
    largest[static_cast<std::size_t>(job.tensor - plan.tensors.data())] =
        job.largest_input != 0 ? job.largest_input : widest;
  }
  return largest;
}

void FolderCalibration::set_cache_scales() {
  const std::map<std::size_t, CacheRange> ranges = measure_caches(*calibration_);
  // For a layer that reads another's cache.
  CacheRange widest;
  for (const auto& [layer, range] : ranges)
    widest = {std::max(widest.keys, range.keys), std::max(widest.values, range.values)};
  if (widest.keys == 0 || widest.values == 0)
    job_.config.model_type().refuse(ErrorCode::Unsupported,
                                    "it has no cache; leave out --kv-cache");
  for (StoredTensor& tensor : job_.file.tensors) {
    const bool is_keys = tensor.name.ends_with(kKeyScale);
    if (!is_keys && !tensor.name.ends_with(kValueScale)) continue;
    const auto found =
        ranges.find(parse_number<std::size_t>(LayeredName(tensor.name).number).value_or(SIZE_MAX));
    const CacheRange range = found != ranges.end() ? found->second : widest;
    tensor = cache_scale(tensor.name, is_keys ? range.keys : range.values, tensor.meta.dtype());
  }
}

}  // namespace bitlathe
