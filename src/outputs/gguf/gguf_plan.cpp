#include "outputs/gguf/gguf_plan.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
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
  // llama.cpp's name for it.
  if (codec == &codec_of(DType::MXFP4)) return DType::GgufMxfp4;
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
  return planned;
}

/// Without importance weights. As in llama-quantize, embeddings and the output layer are exempt:
/// an imatrix seldom has them.
std::optional<std::string> objection_to(const Plan& plan, const Preset& preset,
                                        const GgufRoles& roles) {
  using enum DType;
  constexpr DType kNeedy[] = {IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS};
  if (preset.needs_importance) {
    return fmt::format(
        "{} loses too much without importance weights; give --calibration or --imatrix, or choose "
        "a larger scheme",
        preset.name);
  }
  for (const PlannedTensor& tensor : plan.tensors) {
    if (tensor.copied() || std::ranges::count(kNeedy, tensor.dtype) == 0) continue;
    const Role role = roles.role(tensor.source->name);
    if (role == Role::Output || role == Role::Embedding) continue;
    return fmt::format(
        "tensor \"{}\" loses too much as {} without importance weights; give --calibration or "
        "--imatrix, or choose a larger type",
        tensor.source->name, dtype_name(tensor.dtype));
  }
  return std::nullopt;
}

void refuse_requantizing(const Plan& plan) {
  for (const PlannedTensor& tensor : plan.tensors) {
    if (tensor.copied() || codec_of(tensor.source_type()).is_plain()) continue;
    fail(ErrorCode::InvalidArgument,
         "tensor \"{}\" is {} already, and would lose twice; start from the model in f16, bf16 or "
         "f32, or give --allow-requantize",
         tensor.source->name, dtype_name(tensor.source_type()));
  }
}

std::vector<PresetChoice> choices_for(const GgufJob& job, const Preset& preset) {
  const Recipe& recipe = job.recipe;
  PresetUse use = {.has_importance = recipe.calibration || job.imatrix};
  if (!recipe.llama_quantize) return apply_preset(preset, job.model, use);
  if (recipe.llama_quantize->copies) return {job.model.tensors.size(), {{}, "COPY"}};
  use.pure = recipe.llama_quantize->pure;
  use.copies_mxfp4 = false;
  use.is_uncounted = [&](const std::string& name) {
    return recipe.overrides.find(name) != nullptr;
  };
  return apply_preset(preset, job.model, use);
}

std::vector<StoredTensor> as_written(const Plan& plan) {
  std::vector<StoredTensor> written;
  written.reserve(plan.tensors.size());
  for (const PlannedTensor& tensor : plan.tensors) {
    written.push_back({tensor.source->name,
                       TensorMeta::from_shape(tensor.source->meta.shape(), tensor.dtype),
                       {}});
  }
  return written;
}

void place_tensors(const GgufMetadata& metadata, std::span<const std::size_t> part_starts,
                   Plan& plan) {
  const std::vector<StoredTensor> written = as_written(plan);
  plan.parts.clear();
  std::size_t next = 0;
  for (FileLayout& part : lay_out_gguf_parts(metadata, written, part_starts)) {
    plan.parts.push_back({std::move(part.header), part.file_size, next});
    for (const std::size_t offset : part.offsets) {
      plan.tensors[next].offset = offset;
      plan.tensors[next].bytes = written[next].meta.byte_size();
      ++next;
    }
  }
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
  place_tensors(metadata, std::array<std::size_t, 1>{0}, plan);
}

// llama.cpp cannot multiply by f64.
bool is_gguf_weight_type(const Codec& codec) {
  return codec.gguf_type && codec.encode != nullptr && codec.dtype != DType::F64;
}

const Preset& gguf_preset(std::string_view scheme) {
  if (const Preset* preset = find_preset(scheme.empty() ? kDefaultPreset : scheme)) return *preset;
  std::vector<std::string_view> names;
  for (const Preset& candidate : all_presets()) names.push_back(candidate.name);
  fail(ErrorCode::InvalidArgument, "\"{}\" is not a scheme for GGUF; choose from {}", scheme,
       fmt::join(names, ", "));
}

void check_gguf_overrides(const Overrides& overrides) {
  for (const Overrides::Rule& rule : overrides.rules()) override_type(rule, DType::F32);
}

void lay_out_gguf_plan(const GgufJob& job, const Preset& preset, Plan& plan) {
  const std::optional<LlamaQuantizeRecipe>& stock = job.recipe.llama_quantize;
  GgufMetadata metadata = job.model.metadata;
  metadata.set("general.quantization_version", std::uint32_t{2});
  if (!stock || !stock->copies) metadata.set("general.file_type", preset.file_type);
  for (const GgufEntry& entry : job.last_entries) metadata.put(entry);
  if (job.imatrix) job.imatrix->describe_in(metadata);

  std::vector<std::size_t> part_starts = {0};
  if (stock && stock->keeps_split) part_starts = job.model.part_starts;
  if (job.recipe.part_bytes != 0)
    part_starts = gguf_part_starts(metadata, as_written(plan), job.recipe.part_bytes);
  place_tensors(metadata, part_starts, plan);
  plan.lay_out_again = [&job, &preset](Plan& changed) { lay_out_gguf_plan(job, preset, changed); };
}

Plan plan_gguf_copy(const GgufModel& model) {
  Plan plan{"copy"};
  for (const StoredTensor& tensor : model.tensors)
    plan.tensors.push_back(plan_tensor(tensor, {}, Overrides({})));
  lay_out_gguf_plan(model.metadata, plan);
  return plan;
}

Plan plan_gguf(const GgufJob& job, const Preset& preset) {
  const Recipe& recipe = job.recipe;
  const GgufModel& model = job.model;
  const Imatrix* imatrix = job.imatrix.get();
  const std::optional<LlamaQuantizeRecipe>& stock = recipe.llama_quantize;
  const std::vector<PresetChoice> choices = choices_for(job, preset);
  Plan plan{.scheme = std::string(stock && stock->copies ? "copy" : preset.name),
            .warnings = model.warnings};
  const NormImportance norms(model);
  std::vector<std::string> quantizable;
  for (std::size_t i = 0; i < choices.size(); ++i) {
    const StoredTensor& source = model.tensors[i];
    PlannedTensor& tensor =
        plan.tensors.emplace_back(plan_tensor(source, choices[i], recipe.overrides));
    if (!choices[i].dtype) continue;
    keep_trained_levels(job.lossless[i], !stock && recipe.overrides.find(source.name) == nullptr,
                        tensor);
    quantizable.push_back(source.name);
    tensor.importance = norms.for_tensor(source);
  }

  // llama-quantize's dry run only warns.
  const bool is_lenient = stock && recipe.dry_run;
  if (const auto objection = objection_to(plan, preset, GgufRoles(model));
      objection && !recipe.calibration && imatrix == nullptr) {
    if (!is_lenient) fail(ErrorCode::InvalidArgument, "{}", *objection);
    plan.warnings.push_back(*objection);
  }
  if (stock && !stock->may_requantize && !is_lenient) refuse_requantizing(plan);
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
  lay_out_gguf_plan(job, preset, plan);
  return plan;
}

}  // namespace bitlathe
