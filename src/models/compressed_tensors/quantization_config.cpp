#include "models/compressed_tensors/quantization_config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <vector>

#include "codecs/scales.h"
#include "core/text.h"
#include "files/io/json.h"

namespace bitlathe {
namespace {

constexpr std::string_view kExpertsPattern = R"(re:.*\.experts\.\d+\.)";

std::string escaped(std::string_view text) {
  std::string pattern;
  for (const char c : text) {
    if (contains(R"(.^$*+?()[]{}|\)", {&c, 1})) pattern += '\\';
    pattern += c;
  }
  return pattern;
}

bool is_plain_layer(const FolderModule& module) {
  return module.tower.empty() && module.kind != ModuleKind::Expert &&
         module.kind != ModuleKind::OutsideLayers;
}

/// Expressions that match the chosen modules of the repeated layers, and none of the others.
std::vector<std::string> layer_patterns(std::span<const FolderModule> modules,
                                        std::string_view model_type,
                                        const std::function<bool(const FolderModule&)>& is_chosen) {
  // Of the others: all that follows any dot.
  std::set<std::string_view> endings;
  for (const FolderModule& module : modules) {
    if (!is_plain_layer(module) || is_chosen(module)) continue;
    for (std::string_view rest = module.name; contains(rest, ".");)
      endings.insert(rest = rest.substr(rest.find('.') + 1));
  }
  std::map<std::pair<std::string, std::string>, std::vector<std::string_view>> numbers;
  for (const FolderModule& module : modules) {
    if (!is_plain_layer(module) || !is_chosen(module)) continue;
    const LayeredName name(within_base_model(module.name, model_type));
    const bool needs_head = endings.contains(std::string(name.number).append(name.tail));
    numbers[{needs_head ? escaped(name.head) : "", escaped(name.tail)}].push_back(name.number);
  }
  std::vector<std::string> patterns;
  for (const auto& [around, choices] : numbers) {
    const std::set<std::string_view> each(choices.begin(), choices.end());
    patterns.push_back(
        fmt::format(R"(re:(.*\.)?{}({}){}$)", around.first, fmt::join(each, "|"), around.second));
  }
  return patterns;
}

std::string outer_pattern(const FolderModule& module, std::string_view model_type) {
  return fmt::format(R"((.*\.)?{}$)", escaped(within_base_model(module.name, model_type)));
}

std::vector<std::string> ignored(std::span<const FolderModule> modules,
                                 std::string_view model_type) {
  // All that is outside the repeated layers, be it in the checkpoint or added by the loader.
  std::string outside = R"(re:(?!(.*\.)?\d+\.))";
  std::set<std::string> others;
  bool ignores_head = true;
  for (const FolderModule& module : modules) {
    if (module.kind == ModuleKind::OutsideLayers && module.scheme) {
      outside += fmt::format("(?!{})", outer_pattern(module, model_type));
      ignores_head = ignores_head && module.name != "lm_head";
    }
    if (!module.tower.empty()) others.insert("re:.*" + escaped(module.tower));
    if (module.kind != ModuleKind::Expert || !module.tower.empty()) continue;
    others.insert(R"(re:.*\.(gate|router)$)");
    if (!module.scheme) others.emplace(kExpertsPattern);
  }
  std::vector<std::string> patterns =
      layer_patterns(modules, model_type, [](const FolderModule& it) { return !it.scheme; });
  patterns.insert(patterns.begin(), others.begin(), others.end());
  patterns.insert(patterns.begin(), outside + ".*");
  if (ignores_head) patterns.insert(patterns.begin(), "lm_head");
  return patterns;
}

std::string arguments(int bits, bool is_integer, bool is_symmetric, std::string_view dynamic,
                      std::string_view strategy) {
  return fmt::format(
      R"({{"num_bits": {}, "type": "{}", "symmetric": {}, "dynamic": {}, "strategy": {}}})", bits,
      is_integer ? "int" : "float", is_symmetric, dynamic, strategy);
}

constexpr std::string_view kNvfp4Strategy =
    R"("tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn")";

std::string weight_arguments(const FolderScheme& scheme) {
  const Granularity& granularity = scheme.weights.granularity;
  std::string strategy = granularity.kind == Granularity::Kind::Group
                             ? fmt::format(R"("group", "group_size": {})", granularity.group_size)
                             : json_quoted(granularity.name());
  if (scheme.inputs == FolderScheme::Inputs::Fp8Groups)
    strategy = fmt::format(R"("block", "block_structure": [{0}, {0}])", FolderScheme::kBlock);
  if (scheme.weights.dtype == DType::NVFP4) strategy = kNvfp4Strategy;
  if (scheme.weights.dtype == DType::MXFP4) strategy += R"(, "scale_dtype": "torch.uint8")";
  const ScaledFormat& format = scaled_format_of(scheme.weights);
  return arguments(format.bits, format.is_integer(), !scheme.has_zero_points(), "false", strategy);
}

std::string input_arguments(FolderScheme::Inputs inputs) {
  using enum FolderScheme::Inputs;
  if (inputs == Float) return "null";
  if (inputs == Nvfp4) return arguments(4, false, true, R"("local")", kNvfp4Strategy);
  return arguments(8, inputs == Int8, true, "true",
                   inputs == Fp8Groups
                       ? fmt::format(R"("group", "group_size": {})", FolderScheme::kBlock)
                       : R"("token")");
}

std::string json_list(std::vector<std::string> texts, std::size_t indent) {
  std::ranges::transform(texts, texts.begin(), json_quoted);
  const std::string line = "\n" + std::string(indent, ' ');
  return fmt::format("[{0}  {1}{0}]", line, fmt::join(texts, "," + line + "  "));
}

struct ConfigGroup {
  FolderScheme scheme;
  std::vector<std::string> targets = {};
  std::size_t layers = 0;
};

std::vector<ConfigGroup> groups_of(std::span<const FolderModule> modules,
                                   std::string_view model_type) {
  std::vector<ConfigGroup> groups;
  // transformers gives the experts the first group that has their name anywhere in it.
  const auto expert = std::ranges::find_if(
      modules, [](const FolderModule& it) { return it.kind == ModuleKind::Expert && it.scheme; });
  if (expert != modules.end())
    groups.push_back({*expert->scheme, {std::string(kExpertsPattern) + ".*"}});
  for (const FolderModule& module : modules) {
    if (!module.scheme || module.kind == ModuleKind::Expert) continue;
    auto group = std::ranges::find(groups, *module.scheme, &ConfigGroup::scheme);
    if (group == groups.end()) group = groups.insert(group, {*module.scheme});
    if (module.kind == ModuleKind::OutsideLayers) {
      group->targets.push_back("re:" + outer_pattern(module, model_type));
    } else {
      ++group->layers;
    }
  }
  const auto usual = std::ranges::max_element(groups, {}, &ConfigGroup::layers);
  for (ConfigGroup& group : groups) {
    if (&group == &*usual && group.layers != 0) {
      group.targets.insert(group.targets.begin(), "Linear");
      continue;
    }
    const auto has_scheme = [&](const FolderModule& it) { return it.scheme == group.scheme; };
    std::ranges::copy(layer_patterns(modules, model_type, has_scheme),
                      std::back_inserter(group.targets));
  }
  return groups;
}

}  // namespace

std::string describe_quantization(std::span<const FolderModule> modules,
                                  std::string_view model_type, bool scales_kv_cache) {
  std::vector<std::string> groups;
  std::set<std::string_view> layouts;
  for (const ConfigGroup& group : groups_of(modules, model_type)) {
    layouts.insert(group.scheme.layout());
    groups.push_back(
        fmt::format(R"(
      "group_{}": {{
        "format": "{}",
        "weights": {},
        "input_activations": {},
        "targets": {}
      }})",
                    groups.size(), group.scheme.layout(), weight_arguments(group.scheme),
                    input_arguments(group.scheme.inputs), json_list(group.targets, 8)));
  }
  return fmt::format(R"({{
    "quant_method": "compressed-tensors",
    "format": "{}",
    "quantization_status": "compressed",
    "kv_cache_scheme": {},
    "ignore": {},
    "config_groups": {{{}
    }}
  }})",
                     layouts.size() == 1 ? *layouts.begin() : "mixed-precision",
                     scales_kv_cache ? arguments(8, false, true, "false", R"("tensor")") : "null",
                     json_list(ignored(modules, model_type), 4), fmt::join(groups, ","));
}

}  // namespace bitlathe
