#include "outputs/gguf/size_plan.h"

#include <fmt/format.h>

#include <algorithm>

#include "codecs/blocks/block_format.h"
#include "core/sizes.h"
#include "engine/size_allocation.h"

namespace bitlathe {
namespace {

// Many runtimes do not load it yet, so it must lower the divergence to this share.
constexpr DType kNewestType = DType::Q2_0;
constexpr double kWorthNewestType = 0.8;
constexpr double kShunnedCost = 1e6;

/// Not one for models that were trained on its levels.
bool is_for_any_model(const Preset& preset) {
  const BlockFormat* format = codec_of(preset.base).block_format;
  return format == nullptr || !format->has_single_step();
}

}  // namespace

SizeTarget::SizeTarget(std::string_view size, const GgufJob& job)
    : job_(job),
      model_(job.model),
      bytes_(parse_size(size, count_weights(model_.tensors))),
      smallest_(plan_gguf(job, all_presets().front())),
      candidates_(model_.tensors.size()) {
  const GgufModel& model = job.model;
  const std::vector<PresetChoice> choices = apply_preset(all_presets().front(), model, {true});
  for (std::size_t i = 0; i < choices.size(); ++i) {
    const StoredTensor& tensor = model.tensors[i];
    if (choices[i].dtype.value_or(DType::F32) == DType::F32 ||
        job.recipe.overrides.find(tensor.name) != nullptr)
      continue;
    PlannedTensor& planned = smallest_.tensors[i];
    planned.on_levels = false;
    DType least = widest_type(i);
    // Measuring a type's loss takes a changed copy of the tensor, in the type that it has. MXFP4
    // stays too, as it does under every preset.
    if (codec_of(tensor.meta.dtype()).encode == nullptr ||
        tensor.meta.dtype() == DType::GgufMxfp4) {
      planned.wanted = planned.dtype = least;
      planned.reason = "already quantized";
      continue;
    }
    for (const Codec& codec : all_codecs()) {
      if (codec.block_format == nullptr || tensor.meta.row_length() % codec.block_values != 0 ||
          codec.bits_per_value() >= codec_of(widest_type(i)).bits_per_value()) {
        continue;
      }
      candidates_[i].push_back(&codec);
      if (codec.bits_per_value() < codec_of(least).bits_per_value()) least = codec.dtype;
    }
    planned.wanted = planned.dtype = least;
    planned.reason = "no smaller type fits its rows";
  }
  lay_out_gguf_plan(job, all_presets().front(), smallest_);
  require_size(size, smallest_.file_size(), count_weights(model.tensors));
}

DType SizeTarget::widest_type(std::size_t tensor) const {
  const Codec& stored = codec_of(model_.tensors[tensor].meta.dtype());
  return stored.bits_per_value() <= 16 ? stored.dtype : DType::F16;
}

double SizeTarget::cost_of(const Plan& plan, const Costs& costs) const {
  double total = 0;
  for (std::size_t i = 0; i < costs.size(); ++i) {
    const auto option = std::ranges::find(candidates_[i], plan.tensors[i].dtype, &Codec::dtype);
    if (option != candidates_[i].end())
      total += costs[i][static_cast<std::size_t>(option - candidates_[i].begin())];
  }
  return total;
}

std::size_t SizeTarget::reserve_for_parts() const {
  if (job_.recipe.part_bytes == 0) return 0;
  // Any two neighbouring parts are together more than one part's worth.
  const std::size_t parts =
      std::min(2 * bytes_ / job_.recipe.part_bytes, model_.tensors.size()) + 2;
  return std::min(parts * kGgufPartOverhead, bytes_ - smallest_.file_size());
}

Plan SizeTarget::choose(Costs costs) const {
  Costs without_newest = costs;
  for (std::size_t i = 0; i < costs.size(); ++i) {
    for (std::size_t option = 0; option < costs[i].size(); ++option) {
      const DType dtype = candidates_[i][option]->dtype;
      if (std::ranges::count(job_.lossless[i], dtype) != 0) costs[i][option] = 0;
      without_newest[i][option] = dtype == kNewestType ? kShunnedCost : costs[i][option];
    }
  }
  Plan best = cheapest(without_newest);
  Plan any = cheapest(costs);
  if (cost_of(any, costs) < kWorthNewestType * cost_of(best, without_newest)) best = std::move(any);
  if (std::ranges::count(best.tensors, kNewestType, &PlannedTensor::dtype) != 0) {
    best.warnings.push_back(
        fmt::format("this size is best met with {}, which only a recent llama.cpp loads",
                    dtype_name(kNewestType)));
  }
  return best;
}

Plan SizeTarget::cheapest(const Costs& costs) const {
  // A tensor takes its bytes, and padding as far as the next one.
  const auto alignment = static_cast<std::size_t>(
      model_.metadata.integer("general.alignment").value_or(kGgufDefaultAlignment));
  std::vector<std::vector<SizedOption>> items(costs.size());
  std::size_t header = smallest_.file_size() + reserve_for_parts();
  for (std::size_t i = 0; i < costs.size(); ++i) {
    const auto add = [&](DType dtype, double cost) {
      items[i].push_back(
          {round_up(TensorMeta::from_shape(model_.tensors[i].meta.shape(), dtype).byte_size(),
                    alignment),
           cost});
    };
    for (std::size_t option = 0; option < costs[i].size(); ++option)
      add(candidates_[i][option]->dtype, costs[i][option]);
    add(costs[i].empty() ? smallest_.tensors[i].dtype : widest_type(i), 0);
    header -= round_up(smallest_.tensors[i].bytes, alignment);
  }

  Plan best = smallest_;
  best.scheme = "size";
  const std::vector<std::size_t> choices = choose_within(items, bytes_ - header);
  for (std::size_t i = 0; i < costs.size(); ++i) {
    if (costs[i].empty()) continue;
    PlannedTensor& planned = best.tensors[i];
    planned.wanted = planned.dtype =
        choices[i] < costs[i].size() ? candidates_[i][choices[i]]->dtype : widest_type(i);
    planned.reason =
        fmt::format("adds about {:.2g} to the KL divergence", items[i][choices[i]].cost);
    keep_trained_levels(job_.lossless[i], false, planned);
  }

  // The file is labelled as the best preset that fits, and is that preset if nothing beats it.
  const Preset* label = &*std::ranges::find_if(all_presets(), is_for_any_model);
  std::optional<Plan> best_preset;
  for (const Preset& preset : all_presets()) {
    if (!is_for_any_model(preset)) continue;
    Plan plan = plan_gguf(job_, preset);
    if (plan.file_size() > bytes_ ||
        (best_preset && cost_of(plan, costs) >= cost_of(*best_preset, costs)))
      continue;
    best_preset = std::move(plan);
    label = &preset;
  }
  if (best_preset && cost_of(*best_preset, costs) < cost_of(best, costs)) return *best_preset;
  lay_out_gguf_plan(job_, *label, best);
  return best;
}

}  // namespace bitlathe
