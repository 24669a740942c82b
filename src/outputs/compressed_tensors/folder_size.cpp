// The cost pass measures what each matrix adds to the KL divergence with 4 bits in groups of 32.
// Other schemes are taken to differ from that as their errors in the weights do.
#include "outputs/compressed_tensors/folder_size.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "calibrate/cost_pass.h"
#include "calibrate/smoothing_pass.h"
#include "calibrate/tensor_rounder.h"
#include "core/parallel.h"
#include "engine/size_allocation.h"
#include "files/io/input_file.h"
#include "outputs/compressed_tensors/folder_layout.h"

namespace bitlathe {
namespace {

constexpr std::string_view kMeasuredScheme = "w4a16,group:32";
// Experts can be neither float nor have zero points, so they take the first of these alone.
constexpr std::string_view kSizeSchemes[] = {
    "w4a16",      "w4a16,group:64",      "w4a16,group:32",      "w8a16,channel", "w8a16",
    "w4a16_asym", "w4a16_asym,group:64", "w4a16_asym,group:32", "keep"};
constexpr std::size_t kExpertSchemes = 5;
constexpr std::size_t kSampledRows = 16;

/// For each of the checkpoint's tensors that is in a unit.
std::map<std::size_t, double> measure_sensitivities(const FolderJob& job,
                                                    const CheckpointTrace& trace,
                                                    const Calibration& calibration) {
  const Codec& probe = codec_of(DType::Q4_0);
  Plan plan = {};
  std::map<std::string_view, std::size_t> index_of;
  for (const StoredTensor& tensor : trace.model().tensors) {
    index_of[tensor.name] = plan.tensors.size();
    plan.tensors.push_back({&tensor, tensor.meta.dtype(), tensor.meta.dtype(), ""});
  }
  Candidates candidates(plan.tensors.size());
  std::vector<std::size_t> sharers(plan.tensors.size());
  std::map<std::size_t, std::size_t> weight_of;
  for (std::size_t i = 0; i < job.modules.size(); ++i) {
    const MatrixPlace* place = trace.place(i);
    if (place == nullptr || place->columns->size() % probe.block_values != 0 || !job.modules[i] ||
        job.modules[i]->kind == ModuleKind::OutsideLayers ||
        job.modules[i]->kind == ModuleKind::Sensitive)
      continue;
    const std::size_t weight = weight_of[i] = index_of.at(place->weight);
    candidates[weight] = {&probe};
    ++sharers[weight];
  }
  const Costs costs =
      measure_costs(smoothed_plan(plan, calibration.smoothed.get()), candidates, calibration);
  std::map<std::size_t, double> found;
  double mean = weight_of.empty() ? 1 : 0;
  for (const auto [tensor, weight] : weight_of) {
    found[tensor] = costs[weight].front() / static_cast<double>(sharers[weight]);
    mean += found[tensor] / static_cast<double>(weight_of.size());
  }
  for (std::size_t i = 0; i < job.modules.size(); ++i) found.try_emplace(i, mean);
  return found;
}

double squared_error(const std::optional<FolderScheme>& scheme, std::vector<float> rows,
                     std::size_t columns) {
  const std::vector<float> original = rows;
  if (scheme) round_in_place(scheme->rule(DType::F32), rows, columns);
  double sum = 0;
  for (std::size_t i = 0; i < rows.size(); ++i) sum += std::pow(double{rows[i]} - original[i], 2);
  return sum;
}

struct UnitChoices {
  std::vector<SchemeUnit> variants;
  std::vector<SizedOption> options;
};

UnitChoices choices_for(const FolderJob& job, const SchemeUnit& unit,
                        const std::map<std::size_t, double>& sensitivities) {
  UnitChoices choices;
  const bool has_experts = job.modules[unit.tensors.front()]->kind == ModuleKind::Expert;
  const std::span names(kSizeSchemes);
  if (!unit.is_free) choices.variants = {unit};
  for (const std::string_view name : has_experts ? names.first(kExpertSchemes) : names) {
    if (unit.is_free)
      job.assign(choices.variants.emplace_back(unit), FolderScheme::parse(name, std::nullopt));
  }
  choices.options.resize(choices.variants.size());
  for (const std::size_t tensor : unit.tensors) {
    const StoredTensor& source = job.file.tensors[tensor];
    const Shape& shape = source.meta.shape();
    std::vector<float> rows;
    const std::size_t count = std::min(kSampledRows, shape[0]);
    for (std::size_t i = 0; i < count; ++i) append_rows(source, i * shape[0] / count, 1, rows);
    const double measured =
        squared_error(FolderScheme::parse(kMeasuredScheme, std::nullopt), rows, shape[1]);
    for (std::size_t i = 0; i < choices.options.size(); ++i) {
      const std::optional<FolderScheme>& scheme = choices.variants[i].scheme;
      choices.options[i].bytes += packed_bytes(job, tensor, scheme);
      choices.options[i].cost +=
          sensitivities.at(tensor) * squared_error(scheme, rows, shape[1]) / (measured + 1e-30);
    }
  }
  return choices;
}

std::size_t size_limit(const FolderJob& job) {
  return parse_size(job.recipe.size, count_weights(job.file.tensors));
}

}  // namespace

std::size_t folder_bytes(const FolderJob& job) {
  Plan plan = job.plan();
  lay_out_folder(job, {}, plan);
  return plan.file_size();
}

std::size_t expected_folder_bytes(const FolderJob& job) {
  if (job.recipe.size.empty()) return folder_bytes(job);
  return std::min(size_limit(job), total_size(job.file.files));
}

void fit_folder_to_size(FolderJob& job, const CheckpointTrace& trace,
                        const Calibration& calibration) {
  const std::map<std::size_t, double> sensitivities =
      measure_sensitivities(job, trace, calibration);
  std::vector<UnitChoices> choices(job.units.size());
  parallel_for(calibration.model->context(), choices.size(), 1, [&](std::size_t i, std::size_t) {
    choices[i] = choices_for(job, job.units[i], sensitivities);
  });
  std::vector<std::vector<SizedOption>> items;
  std::size_t least = 0;
  for (const UnitChoices& unit : choices) least += items.emplace_back(unit.options).front().bytes;

  // Headers depend on the choice, so what they add is taken from the room, until all of it fits.
  const std::size_t limit = size_limit(job);
  const std::vector<SchemeUnit> smallest = job.units;
  const std::size_t smallest_bytes = folder_bytes(job);
  for (std::size_t room = limit - smallest_bytes; room != 0;) {
    const std::vector<std::size_t> chosen = choose_within(items, least + room);
    for (std::size_t i = 0; i < chosen.size(); ++i) {
      if (!job.units[i].is_free) continue;
      job.units[i] = choices[i].variants[chosen[i]];
      job.units[i].reason =
          fmt::format("adds about {:.2g} to the KL divergence", items[i][chosen[i]].cost);
    }
    const std::size_t bytes = folder_bytes(job);
    // A folder that is all float would have no scheme for its config to name.
    const bool is_all_float = std::ranges::none_of(
        job.units, [](const SchemeUnit& unit) { return unit.scheme.has_value(); });
    if (bytes <= limit && !is_all_float) return;
    if (is_all_float) room = std::min(room, bytes - std::min(bytes, smallest_bytes));
    room -= std::min(room, std::max(bytes > limit ? bytes - limit : 1, room / 1000));
  }
  job.units = smallest;
}

}  // namespace bitlathe
