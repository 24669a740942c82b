#include "models/sources/adapter_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <regex>

#include "core/fail.h"
#include "core/text.h"
#include "files/io/limits.h"
#include "files/io/paths.h"

namespace bitlathe {
namespace {

/// PEFT's default for both r and lora_alpha.
constexpr std::size_t kUsualRank = 8;

/// Keys that are read, or that matter only in training or in choosing the modules to adapt.
constexpr std::string_view kKnownKeys =
    "alpha_pattern astra_config auto_mapping base_model_name_or_path bias corda_config "
    "enable_lora ensure_weight_tying eva_config exclude_modules fan_in_fan_out inference_mode "
    "init_lora_weights layers_pattern layers_to_transform loftq_config lora_alpha lora_bias "
    "lora_dropout lora_ga_config megatron_core merge_weights modules_to_save peft_type "
    "peft_version qalora_group_size r rank_pattern revision runtime_config target_modules "
    "target_parameters task_type trainable_token_indices use_dora use_rslora";

struct LoraVariant {
  std::string_view key;
  std::string_view name;
  /// Whether any one set of weights computes what the adapter does.
  bool merges = true;
};

constexpr LoraVariant kRefusedVariants[] = {{"alora_invocation_tokens", "activated LoRA", false},
                                            {"arrow_config", "Arrow", false},
                                            {"kasa_config", "KaSA"},
                                            {"layer_replication", "replicated layers"},
                                            {"megatron_config", "Megatron's layers"},
                                            {"monteclora_config", "MonteCLoRA"},
                                            {"use_bdlora", "block-diagonal LoRA"},
                                            {"use_qalora", "QA-LoRA"},
                                            {"velora_config", "VeLoRA"}};

bool is_set(const Json& setting) {
  if (setting.is_flag()) return setting.flag();
  if (setting.is_object()) return !setting.members().empty();
  return setting.is_array() ? !setting.items().empty() : static_cast<bool>(setting);
}

void require_plain_lora(const Json& settings) {
  if (settings["peft_type"].text_or("") != "LORA") {
    settings["peft_type"].refuse(
        ErrorCode::Unsupported,
        fmt::format("bitlathe merges only LORA adapters; if this kind can be merged, {}",
                    kPeftRoute));
  }
  for (const LoraVariant& variant : kRefusedVariants) {
    if (!is_set(settings[variant.key])) continue;
    settings[variant.key].refuse(
        ErrorCode::Unsupported,
        variant.merges
            ? fmt::format("bitlathe cannot merge {}, so {}", variant.name, kPeftRoute)
            : fmt::format("{} changes from token to token, so it cannot be merged", variant.name));
  }
  const Json start = settings["init_lora_weights"];
  if (start.is_text() &&
      !lists_word("gaussian eva mica nora orthogonal", lower_case(start.text()))) {
    start.refuse(
        ErrorCode::Unsupported,
        fmt::format("such an adapter was trained on changed base weights, so {}", kPeftRoute));
  }
}

/// For a pattern whose only special characters are dots, and a ^ at its start.
bool ends_with_pattern(std::string_view module, std::string_view pattern) {
  const bool is_whole = pattern.starts_with('^');
  if (is_whole) pattern.remove_prefix(1);
  if (pattern.size() > module.size()) return false;
  const std::size_t start = module.size() - pattern.size();
  return (start == 0 || (!is_whole && module[start - 1] == '.')) &&
         std::ranges::equal(pattern, module.substr(start),
                            [](char wanted, char c) { return wanted == c || wanted == '.'; });
}

std::regex compile_pattern(std::string_view pattern, const Json& entry) {
  auto flags = std::regex::ECMAScript | std::regex::nosubs;
#ifdef __GLIBCXX__
  // No pattern in a file may take exponential time.
  flags |= std::regex_constants::__polynomial;
#endif
  try {
    // These are anchors in Python, and letters here.
    if (!contains(pattern, "\\A") && !contains(pattern, "\\Z")) {
      return std::regex(fmt::format(R"((.*\.)?({}))", pattern), flags);
    }
  } catch (const std::regex_error&) {  // NOLINT(bugprone-empty-catch): refused below.
  }
  entry.refuse(
      ErrorCode::Unsupported,
      fmt::format("bitlathe cannot read its key as a regular expression, so {}", kPeftRoute));
}

Json read_adapter_settings(const std::filesystem::path& folder) {
  if (!is_present(folder / kAdapterConfigName)) {
    fail(ErrorCode::BadFile,
         "{} has no {}; --lora takes an adapter as PEFT saves it, and a whole model is the input",
         folder.string(), kAdapterConfigName);
  }
  Json settings = Json::read(folder / kAdapterConfigName);
  require_plain_lora(settings);
  return settings;
}

}  // namespace

AdapterConfig::AdapterConfig(const std::filesystem::path& folder)
    : settings_(read_adapter_settings(folder)),
      ranks_(read_patterns(settings_["rank_pattern"])),
      alphas_(read_patterns(settings_["alpha_pattern"])) {}

std::size_t AdapterConfig::rank(const std::string& module) const {
  const Json rank = value_for(ranks_, module, "r");
  return rank ? rank.count(1, limits::kWidth) : kUsualRank;
}

float AdapterConfig::scale(const std::string& module) const {
  const Json alpha = value_for(alphas_, module, "lora_alpha");
  if (std::abs(alpha.number_or(0)) > 1e30) {
    alpha.refuse(ErrorCode::BadFile, "a number that fits in a float is needed");
  }
  const auto r = static_cast<double>(rank(module));
  return static_cast<float>(alpha.number_or(kUsualRank) /
                            (settings_["use_rslora"].flag_or(false) ? std::sqrt(r) : r));
}

bool AdapterConfig::lists(std::string_view key, std::string_view module) const {
  return std::ranges::any_of(settings_[key].items(),
                             [&](const Json& ending) { return module.ends_with(ending.text()); });
}

std::vector<std::string> AdapterConfig::warnings() const {
  std::vector<std::string> warnings;
  for (const auto& [key, value] : settings_.members()) {
    if (!is_set(value) || lists_word(kKnownKeys, key)) continue;
    warnings.push_back(
        fmt::format("bitlathe does not know {} in {}, and merges a plain LoRA without it",
                    json_quoted(key), kAdapterConfigName));
  }
  return warnings;
}

std::vector<AdapterConfig::Pattern> AdapterConfig::read_patterns(const Json& setting) {
  std::vector<Pattern> patterns;
  std::size_t expressions = 0;
  for (const auto& [key, value] : setting.members()) {
    // Some adapters name each of thousands of modules, and those need no regular expression.
    const bool is_plain = key.find_first_of("^$\\*+?()[]{}|", key.starts_with('^')) == key.npos;
    expressions += !is_plain;
    if (key.size() > limits::kNameBytes || expressions > limits::kAdapterExpressions ||
        patterns.size() == limits::kAdapterPatterns) {
      setting.refuse(
          ErrorCode::LimitExceeded,
          fmt::format("the limit is {} keys of {} bytes, {} of them regular expressions",
                      limits::kAdapterPatterns, limits::kNameBytes, limits::kAdapterExpressions));
    }
    if (is_plain) {
      patterns.emplace_back(
          [pattern = key](const std::string& module) { return ends_with_pattern(module, pattern); },
          value);
    } else {
      patterns.emplace_back(
          [expression = compile_pattern(key, value)](const std::string& module) {
            return std::regex_match(module, expression);
          },
          value);
    }
  }
  return patterns;
}

Json AdapterConfig::value_for(const std::vector<Pattern>& patterns, const std::string& module,
                              std::string_view otherwise) const {
  const auto found =
      std::ranges::find_if(patterns, [&](const Pattern& entry) { return entry.matches(module); });
  return found != patterns.end() ? found->value : settings_[otherwise];
}

}  // namespace bitlathe
