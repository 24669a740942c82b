#include "outputs/compressed_tensors/folder_plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>

#include "codecs/scales.h"
#include "core/fail.h"
#include "engine/strips.h"
#include "models/compressed_tensors/experts.h"

namespace bitlathe {
namespace {

constexpr std::size_t kLargestGroup = 128;
constexpr std::size_t kSmallestGroup = 32;
constexpr std::string_view kKeepExperts = R"(--override '\.experts\.=keep')";

bool is_quantized_by_default(ModuleKind kind) {
  return kind == ModuleKind::Linear || kind == ModuleKind::Expert;
}

std::string_view why_in_float(const FolderModule& module) {
  if (!module.tower.empty()) return "in a tower beside the text model";
  if (module.kind == ModuleKind::Sensitive) return "a router, or read directly by its layer";
  return module.kind == ModuleKind::OutsideLayers ? "outside the repeated layers"
                                                  : "not named as a linear layer is";
}

int width_of(const std::optional<FolderScheme>& scheme) {
  return scheme ? scaled_format_of(scheme->weights).bits : 16;
}

/// transformers decodes experts as it loads them, by code that knows only these.
bool loads_as_experts(const FolderScheme& scheme) {
  if (scheme.weights.dtype == DType::Fp8E4M3)
    return scheme.inputs != FolderScheme::Inputs::Fp8Groups;
  return scheme.is_packed() && !scheme.has_zero_points() && scheme.weights.dtype != DType::NVFP4;
}

}  // namespace

FolderJob::FolderJob(const Recipe& settings, TensorFile opened, const FolderScheme& usual)
    : recipe(settings),
      folder(opened.files[0].parent_path() / "."),
      config(folder),
      file(std::move(opened)) {
  config.require_quantizable();
  refuse_foreign_codes(file);
  const auto needs_splitting = [&](const StoredTensor& tensor) {
    const Overrides::Rule* rule =
        is_expert_stack(tensor) ? recipe.overrides.find(tensor.name) : nullptr;
    return is_expert_stack(tensor) && (rule == nullptr || !means_keep(rule->scheme));
  };
  if (std::ranges::any_of(file.tensors, needs_splitting))
    split_experts(config.model_type().text(), file.tensors);
  if (std::ranges::any_of(file.tensors, needs_splitting)) {
    config.model_type().refuse(
        ErrorCode::Unsupported,
        fmt::format("transformers cannot load its experts quantized, and they are most of it; "
                    "write a .gguf, or quantize the rest alone with {}",
                    kKeepExperts));
  }
  find_modules();
  find_units(usual);
  require_loadable();
}

void FolderJob::find_modules() {
  bool has_text_layers = false;
  for (const StoredTensor& source : file.tensors) {
    if (source.params) {
      fail(ErrorCode::Unsupported, "\"{}\" is already {}; start from the model in f16, bf16 or f32",
           source.name, dtype_name(source.meta.dtype()));
    }
    std::optional<FolderModule>& module = modules.emplace_back();
    const std::optional<std::string_view> name = module_of_weight(source.name);
    if (!name || source.meta.shape().size() != 2 || source.meta.numel() == 0 ||
        codec_of(source.meta.dtype()).kind != CodecKind::Float)
      continue;
    module = {std::string(*name), module_kind(*name), tower_word(*name)};
    has_text_layers |= module->tower.empty() && is_quantized_by_default(module->kind);
  }
  // Then the tower is the model.
  for (std::optional<FolderModule>& module : modules) {
    if (module && !has_text_layers) module->tower = {};
  }
}

void FolderJob::find_units(const FolderScheme& usual) {
  const bool is_one_unit = config.limits().renames_layers;
  std::map<std::string, std::size_t> unit_of;
  std::vector<std::string> matrices;
  std::size_t passed_over = 0;
  std::size_t joined = 0;
  for (std::size_t i = 0; i < modules.size(); ++i) {
    if (!modules[i]) {
      if (is_expert_stack(file.tensors[i])) matrices.push_back(file.tensors[i].name);
      continue;
    }
    const FolderModule& module = *modules[i];
    const Overrides::Rule* rule =
        recipe.overrides.find(matrices.emplace_back(file.tensors[i].name));
    const std::optional<FolderScheme> wanted =
        rule != nullptr
            ? FolderScheme::parse(rule->scheme, find_folder_scheme(rule->scheme) != nullptr
                                                    ? std::nullopt
                                                    : recipe.granularity)
            : usual;
    if (!module.tower.empty() || module.kind == ModuleKind::Sensitive ||
        (module.kind == ModuleKind::OutsideLayers && may_be_tied(module.name) &&
         config.may_tie_embeddings())) {
      passed_over += rule != nullptr && wanted ? 1 : 0;
      continue;
    }
    if (rule == nullptr && !is_quantized_by_default(module.kind)) continue;
    const std::string key = module.kind == ModuleKind::Expert ? "experts"
                            : is_one_unit && module.kind == ModuleKind::Linear
                                ? "layers"
                                : fused_module(module.name);
    const auto [entry, is_new] = unit_of.try_emplace(key, units.size());
    SchemeUnit& unit = is_new ? units.emplace_back() : units[entry->second];
    unit.tensors.push_back(i);
    joined += !is_new && wanted != unit.wanted ? 1 : 0;
    // An override counts for more than the scheme, and of two overrides the wider.
    if (is_new || (rule != nullptr && (unit.is_free || width_of(wanted) > width_of(unit.wanted)))) {
      unit.wanted = wanted;
      unit.reason = rule != nullptr ? "override " + rule->text : "the scheme";
      unit.is_free = rule == nullptr;
    }
  }
  for (SchemeUnit& unit : units) assign(unit, unit.wanted);

  warnings = recipe.overrides.warn_of_unused(matrices);
  if (passed_over != 0) {
    warnings.push_back(fmt::format(
        "{} matrices stay float despite --override, as loaders need that of towers, routers and "
        "tied embeddings",
        passed_over));
  }
  if (joined != 0) {
    warnings.emplace_back(
        "an override also covers the matrices that loaders need to be alike, such as q, k and v, "
        "gate and up, or all the experts");
  }
  if (std::ranges::any_of(units, [](const SchemeUnit& unit) {
        return unit.scheme && unit.scheme->packs_words() &&
               !suits_kernels(unit.scheme->weights.granularity);
      }))
    warnings.emplace_back(
        "vLLM takes only groups of 32, 64 or 128, so it will not run this folder");
}

void FolderJob::assign(SchemeUnit& unit, const std::optional<FolderScheme>& wanted) const {
  unit.scheme = unit.wanted = wanted;
  if (!wanted) return;
  // What all the rows' lengths are multiples of, and their counts.
  std::size_t length = 0;
  std::size_t count = 0;
  std::size_t longest = 0;
  for (const std::size_t tensor : unit.tensors) {
    const Shape& shape = file.tensors[tensor].meta.shape();
    length = std::gcd(length, shape[1]);
    count = std::gcd(count, shape[0]);
    longest = std::max(longest, shape[1]);
  }
  FolderScheme& scheme = *unit.scheme;
  Granularity& granularity = scheme.weights.granularity;
  const std::size_t group =
      granularity.kind == Granularity::Kind::Group ? granularity.group_size : 1;
  if (scheme.inputs == FolderScheme::Inputs::Fp8Groups) {
    // No block may cross from one joined matrix to the next.
    if (length % group != 0 || (unit.tensors.size() > 1 && count % group != 0)) {
      unit.reason = fmt::format("its sides are not multiples of {}", group);
      scheme = find_folder_scheme("fp8_dynamic")->scheme;
    }
  } else if (length % group != 0) {
    unit.reason = fmt::format("rows of {} are not a multiple of {}", length, group);
    granularity.group_size = std::gcd(length, std::bit_floor(std::min(group, kLargestGroup)));
    if (granularity.group_size < kSmallestGroup || !scheme.packs_words())
      scheme = {{.dtype = DType::QInt8, .granularity = Granularity::per_channel()}};
  }
  if (scheme.packs_words() && length * static_cast<std::size_t>(width_of(scheme)) % 32 != 0) {
    unit.reason = fmt::format("rows of {} do not fill 32-bit words", length);
    unit.scheme.reset();
  } else if (longest > Strips::kValues &&
             (scheme.has_zero_points() || scheme.inputs == FolderScheme::Inputs::Fp8Groups)) {
    unit.reason = fmt::format("rows of {} are too long", longest);
    unit.scheme.reset();
  }
}

void FolderJob::require_loadable() const {
  const auto refuse = [&](const std::string& advice) {
    config.model_type().refuse(ErrorCode::Unsupported, advice);
  };
  if (std::ranges::none_of(units, [](const SchemeUnit& it) { return it.scheme.has_value(); })) {
    fail(ErrorCode::Unsupported,
         "{} has no linear layer that bitlathe recognises and may quantize; name their weights "
         "with --override 'REGEX=int8'",
         file.files[0].string());
  }
  const bool is_all_fp8 = std::ranges::all_of(units, [](const SchemeUnit& unit) {
    return !unit.scheme || unit.scheme->weights.dtype == DType::Fp8E4M3;
  });
  for (const SchemeUnit& unit : units) {
    if (unit.scheme && unit.scheme->is_packed() && config.limits().needs_weights) {
      refuse(
          fmt::format("transformers cannot load it in {}, or in any packed scheme; fp8_dynamic, "
                      "fp8_e4m3 and w8a8 work",
                      unit.scheme->name()));
    }
    if (modules[unit.tensors.front()]->kind != ModuleKind::Expert) continue;
    if (unit.scheme ? loads_as_experts(*unit.scheme) : is_all_fp8) continue;
    refuse(fmt::format(
        "transformers cannot load its experts in {}; it can in w4a16, w8a16, fp8_dynamic and "
        R"(mxfp4a16, so choose one as the scheme, or for them alone: --override '\.experts\.=w8a16')",
        unit.scheme ? unit.scheme->name() : "float beside this scheme"));
  }
}

Plan FolderJob::plan() const {
  Plan plan{.scheme = {}, .warnings = warnings};
  for (std::size_t i = 0; i < modules.size(); ++i) {
    const StoredTensor& source = file.tensors[i];
    const DType dtype = source.meta.dtype();
    plan.tensors.push_back(
        {&source, dtype, dtype,
         std::string(modules[i] ? why_in_float(*modules[i]) : "not a weight matrix")});
    // Such as attention masks, which hold infinity.
    plan.tensors.back().unchecked = !module_of_weight(source.name) && !is_expert_stack(source);
  }
  for (const SchemeUnit& unit : units) {
    for (const std::size_t i : unit.tensors) {
      PlannedTensor& tensor = plan.tensors[i];
      tensor.reason = unit.reason;
      if (unit.wanted) tensor.wanted = unit.wanted->weights.dtype;
      if (!unit.scheme) continue;
      tensor.scales = {.rule = unit.scheme->rule(config.loaded_type(tensor.dtype))};
      tensor.dtype = unit.scheme->weights.dtype;
      tensor.reason += unit.scheme->inputs == FolderScheme::Inputs::Fp8Groups
                           ? ", per block"
                           : ", per " + unit.scheme->weights.granularity.name();
    }
  }
  if (needs_bf16()) {
    plan.warnings.emplace_back(
        "config.json now asks for bfloat16, as transformers runs FP4 weights in no other type");
  }
  std::size_t in_layers = 0;
  std::size_t in_float = 0;
  for (const PlannedTensor& tensor : plan.tensors) {
    const std::string& name = tensor.source->name;
    if (LayeredName(name).number.empty() || !tower_word(name).empty()) continue;
    in_layers += tensor.source->meta.numel();
    in_float += tensor.copied() ? tensor.source->meta.numel() : 0;
  }
  if (in_float > in_layers / 4) {
    plan.warnings.push_back(
        fmt::format("{}% of the layers' weights stay float; --dry-run gives the reason for each",
                    100 * in_float / in_layers));
  }
  return plan;
}

bool FolderJob::needs_bf16() const {
  return config.loaded_type(DType::F32) != DType::BF16 &&
         std::ranges::any_of(units, [](const SchemeUnit& unit) {
           return unit.scheme && unit.scheme->is_packed() && !unit.scheme->packs_words();
         });
}

std::string FolderJob::config_text() const {
  std::vector<std::optional<FolderModule>> decided = modules;
  for (const SchemeUnit& unit : units) {
    for (const std::size_t i : unit.tensors) decided[i]->scheme = unit.scheme;
  }
  std::vector<FolderModule> listed;
  for (std::size_t i = 0; i < decided.size(); ++i) {
    if (decided[i]) listed.push_back(*decided[i]);
    const std::string& name = file.tensors[i].name;
    if (is_expert_stack(file.tensors[i])) listed.push_back({name, ModuleKind::Expert});
  }
  return config.with_quantization(
      describe_quantization(listed, config.model_type().text(), recipe.scales_kv_cache),
      needs_bf16() ? "bfloat16" : "");
}

}  // namespace bitlathe
