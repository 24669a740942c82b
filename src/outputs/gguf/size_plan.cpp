#include "outputs/gguf/size_plan.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/fail.h"
#include "core/memory.h"
#include "core/sizes.h"
#include "engine/size_allocation.h"

namespace bitlathe {
namespace {

std::size_t parse_size(std::string_view size, std::size_t weights) {
  const Quantity quantity = parse_quantity(size, "the size");
  if (quantity.unit != "bpw") return parse_bytes(size, "the size");
  return static_cast<std::size_t>(
      std::min(quantity.number * static_cast<double>(weights) / 8, 0x1p60));
}

std::size_t count_weights(const GgufModel& model) {
  std::size_t weights = 0;
  for (const StoredTensor& tensor : model.tensors) weights += tensor.meta.numel();
  return weights;
}

}  // namespace

void SizeTarget::check_syntax(std::string_view size) { parse_size(size, 0); }

SizeTarget::SizeTarget(std::string_view size, const GgufModel& model, const GgufRecipe& recipe)
    : model_(model),
      recipe_(recipe),
      bytes_(parse_size(size, count_weights(model))),
      candidates_(model.tensors.size()) {
  recipe_.preset = all_presets().data();
  smallest_ = plan_gguf(model, recipe_, nullptr);
  const std::vector<PresetChoice> choices = apply_preset(*recipe_.preset, model, true);
  for (std::size_t i = 0; i < choices.size(); ++i) {
    const StoredTensor& tensor = model.tensors[i];
    if (choices[i].dtype.value_or(DType::F32) == DType::F32 ||
        recipe_.overrides.find(tensor.name) != nullptr)
      continue;
    PlannedTensor& planned = smallest_.tensors[i];
    DType least = lossless_type(i);
    // Measuring a type's loss takes a changed copy of the tensor, in the type that it has.
    if (codec_of(tensor.meta.dtype()).encode == nullptr) {
      planned.wanted = planned.dtype = least;
      planned.reason = "already quantized";
      continue;
    }
    for (const Codec& codec : all_codecs()) {
      if (codec.block_format == nullptr || tensor.meta.row_length() % codec.block_values != 0 ||
          codec.bits_per_value() >= codec_of(lossless_type(i)).bits_per_value()) {
        continue;
      }
      candidates_[i].push_back(&codec);
      if (codec.bits_per_value() < codec_of(least).bits_per_value()) least = codec.dtype;
    }
    planned.wanted = planned.dtype = least;
    planned.reason = "no smaller type fits its rows";
  }
  lay_out_gguf_plan(model, *recipe_.preset, nullptr, smallest_);
  if (smallest_.file_size > bytes_) {
    fail(ErrorCode::OutOfRange,
         "this model cannot be made as small as {}; the smallest possible size is {} ({} bytes, "
         "{:.3f}bpw)",
         size, megabytes(smallest_.file_size), smallest_.file_size,
         8 * static_cast<double>(smallest_.file_size) / static_cast<double>(count_weights(model)) +
             0.0005);
  }
}

DType SizeTarget::lossless_type(std::size_t tensor) const {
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

Plan SizeTarget::choose(const Costs& costs) const {
  // A tensor takes its bytes, and padding as far as the next one.
  const auto alignment = static_cast<std::size_t>(
      model_.metadata.integer("general.alignment").value_or(kGgufDefaultAlignment));
  std::vector<std::vector<SizedOption>> items(costs.size());
  std::size_t header = smallest_.file_size;
  for (std::size_t i = 0; i < costs.size(); ++i) {
    const auto add = [&](DType dtype, double cost) {
      items[i].push_back(
          {round_up(TensorMeta::from_shape(model_.tensors[i].meta.shape(), dtype).byte_size(),
                    alignment),
           cost});
    };
    for (std::size_t option = 0; option < costs[i].size(); ++option)
      add(candidates_[i][option]->dtype, costs[i][option]);
    add(costs[i].empty() ? smallest_.tensors[i].dtype : lossless_type(i), 0);
    header -= round_up(smallest_.tensors[i].bytes, alignment);
  }

  Plan best = smallest_;
  best.scheme = "size";
  const std::vector<std::size_t> choices = choose_within(items, bytes_ - header);
  for (std::size_t i = 0; i < costs.size(); ++i) {
    if (costs[i].empty()) continue;
    PlannedTensor& planned = best.tensors[i];
    planned.wanted = planned.dtype =
        choices[i] < costs[i].size() ? candidates_[i][choices[i]]->dtype : lossless_type(i);
    planned.reason =
        fmt::format("adds about {:.2g} to the KL divergence", items[i][choices[i]].cost);
  }

  // The file is labelled as the best preset that fits, and is that preset if nothing beats it.
  GgufRecipe candidate = recipe_;
  const Preset* label = recipe_.preset;
  std::optional<Plan> best_preset;
  for (const Preset& preset : all_presets()) {
    candidate.preset = &preset;
    Plan plan = plan_gguf(model_, candidate, nullptr);
    if (plan.file_size > bytes_ ||
        (best_preset && cost_of(plan, costs) >= cost_of(*best_preset, costs)))
      continue;
    best_preset = std::move(plan);
    label = &preset;
  }
  if (best_preset && cost_of(*best_preset, costs) < cost_of(best, costs)) return *best_preset;
  lay_out_gguf_plan(model_, *label, nullptr, best);
  return best;
}

}  // namespace bitlathe
