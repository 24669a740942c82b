#include "outputs/gguf/gguf_plan.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "codecs/codec.h"
#include "core/fail.h"
#include "models/norm_importance.h"
#include "models/roles.h"

namespace bitlathe {
namespace {

constexpr std::string_view kDefaultPreset = "q4_k_m";

DType override_type(const Overrides::Rule& rule, DType stored) {
  if (means_keep(rule.scheme)) return stored == DType::F64 ? DType::F32 : stored;
  const Codec* codec = find_codec(rule.scheme);
  if (codec != nullptr && is_gguf_weight_type(*codec)) return codec->dtype;
  std::vector<std::string_view> names;
  for (const Codec& candidate : all_codecs()) {
    if (is_gguf_weight_type(candidate)) names.push_back(candidate.name);
  }
  fail(ErrorCode::InvalidArgument,
       "the override \"{}\" must end in keep or one of GGUF's tensor types: {}", rule.text,
       fmt::join(names, ", "));
}

PlannedTensor plan_tensor(const StoredTensor& tensor, const PresetChoice& choice,
                          const Overrides& overrides) {
  const Codec& stored = codec_of(tensor.meta.dtype());
  PlannedTensor planned{&tensor, stored.dtype, stored.dtype, std::string(choice.reason)};
  if (!choice.dtype || stored.kind == CodecKind::Integer) return planned;

  planned.wanted = *choice.dtype;
  if (const Overrides::Rule* rule = overrides.find(tensor.name)) {
    planned.wanted = override_type(*rule, stored.dtype);
    planned.reason = fmt::format("override {}", rule->text);
  }
  planned.dtype = fitting_type(planned.wanted, tensor.meta.row_length());
  if (planned.dtype != planned.wanted) {
    planned.reason = fmt::format("rows of {} are not a multiple of {}", tensor.meta.row_length(),
                                 codec_of(planned.wanted).block_values);
  }
  if (!planned.copied() && stored.decode == nullptr) {
    fail(ErrorCode::Unsupported,
         "tensor \"{}\" is already quantized as {}, which bitlathe cannot decode; start from the "
         "model in f16, bf16 or f32",
         tensor.name, stored.name);
  }
  return planned;
}

void attach_importance(const Imatrix& imatrix, Plan& plan) {
  std::size_t found = 0;
  std::vector<std::string_view> missing;
  for (PlannedTensor& tensor : plan.tensors) {
    if (tensor.copied() || codec_of(tensor.dtype).kind != CodecKind::Block) continue;
    const std::span<const float> importance = imatrix.for_tensor(*tensor.source);
    if (!importance.empty()) tensor.importance.assign(importance.begin(), importance.end());
    found += !importance.empty();
    // llama-imatrix covers the layers alone.
    if (importance.empty() && GgufRoles::layer(tensor.source->name) >= 0)
      missing.push_back(tensor.source->name);
  }
  if (missing.empty()) return;
  if (found == 0) {
    fail(ErrorCode::BadFile,
         "the imatrix names none of this model's tensors, such as \"{}\"; make one from this model",
         missing.front());
  }
  plan.warnings.push_back(fmt::format(
      "the imatrix has nothing for {} tensors, such as \"{}\"; they are rounded without it",
      missing.size(), missing.front()));
}

}  // namespace

void lay_out_gguf_plan(const GgufMetadata& metadata, Plan& plan) {
  std::vector<StoredTensor> written;
  written.reserve(plan.tensors.size());
  for (const PlannedTensor& tensor : plan.tensors) {
    written.push_back({tensor.source->name,
                       TensorMeta::from_shape(tensor.source->meta.shape(), tensor.dtype),
                       {}});
  }
  FileLayout layout = lay_out_gguf(metadata, written);
  for (std::size_t i = 0; i < written.size(); ++i) {
    plan.tensors[i].offset = layout.offsets[i];
    plan.tensors[i].bytes = written[i].meta.byte_size();
  }
  plan.header = std::move(layout.header);
  plan.file_size = layout.file_size;
}

// llama.cpp cannot multiply by f64.
bool is_gguf_weight_type(const Codec& codec) {
  return codec.gguf_type && codec.encode != nullptr && codec.dtype != DType::F64;
}

GgufRecipe::GgufRecipe(std::string_view scheme, Overrides rules)
    : preset(find_preset(scheme.empty() ? kDefaultPreset : scheme)), overrides(std::move(rules)) {
  if (preset == nullptr) {
    std::vector<std::string_view> names;
    for (const Preset& candidate : all_presets()) names.push_back(candidate.name);
    fail(ErrorCode::InvalidArgument, "\"{}\" is not a scheme for GGUF; choose from {}", scheme,
         fmt::join(names, ", "));
  }
  for (const Overrides::Rule& rule : overrides.rules()) override_type(rule, DType::F32);
}

void lay_out_gguf_plan(const GgufModel& model, const Preset& preset, const Imatrix* imatrix,
                       Plan& plan) {
  GgufMetadata metadata = model.metadata;
  metadata.set("general.quantization_version", std::uint32_t{2});
  metadata.set("general.file_type", preset.file_type);
  if (imatrix != nullptr) imatrix->describe_in(metadata);
  lay_out_gguf_plan(metadata, plan);
  plan.lay_out_again = [&model, &preset, imatrix](Plan& changed) {
    lay_out_gguf_plan(model, preset, imatrix, changed);
  };
}

Plan plan_gguf_copy(const GgufModel& model) {
  Plan plan{"copy"};
  for (const StoredTensor& tensor : model.tensors)
    plan.tensors.push_back(plan_tensor(tensor, {}, Overrides({})));
  lay_out_gguf_plan(model.metadata, plan);
  return plan;
}

Plan plan_gguf(const GgufModel& model, const GgufRecipe& recipe, const Imatrix* imatrix) {
  const Preset& preset = *recipe.preset;
  const bool has_importance = recipe.calibrated || imatrix != nullptr;
  if (preset.needs_importance && !has_importance) {
    fail(ErrorCode::InvalidArgument,
         "{} loses too much without importance weights; give --calibration or --imatrix, or choose "
         "a larger scheme",
         preset.name);
  }
  const std::vector<PresetChoice> choices = apply_preset(preset, model, has_importance);
  Plan plan{.scheme = std::string(preset.name), .warnings = model.warnings};
  const NormImportance norms(model);
  std::vector<std::string> quantizable;
  for (std::size_t i = 0; i < choices.size(); ++i) {
    plan.tensors.push_back(plan_tensor(model.tensors[i], choices[i], recipe.overrides));
    if (!choices[i].dtype) continue;
    quantizable.push_back(model.tensors[i].name);
    plan.tensors.back().importance = norms.for_tensor(model.tensors[i]);
  }
  std::ranges::move(recipe.overrides.warn_of_unused(quantizable),
                    std::back_inserter(plan.warnings));
  warn_of_requantizing(plan);
  warn_of_unknown_architecture(preset, model, plan.warnings);
  if (imatrix != nullptr) {
    attach_importance(*imatrix, plan);
    if (imatrix->unreached_experts() != 0) {
      plan.warnings.push_back(fmt::format(
          "calibration reached {} of {} experts; the others are rounded without importance weights",
          imatrix->total_experts() - imatrix->unreached_experts(), imatrix->total_experts()));
    }
  }
  lay_out_gguf_plan(model, preset, imatrix, plan);
  return plan;
}

}  // namespace bitlathe
