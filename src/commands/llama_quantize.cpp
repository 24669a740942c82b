// From llama-quantize's command line to a recipe.
#include <algorithm>
#include <set>
#include <sstream>

#include "bitlathe/commands.h"
#include "commands/driver.h"
#include "commands/run_command.h"
#include "core/fail.h"
#include "core/text.h"
#include "files/io/limits.h"
#include "files/io/utf8.h"
#include "outputs/gguf/gguf_output.h"

namespace bitlathe {
namespace {

bool means_copy(std::string_view type) { return lower_case(type) == "copy"; }

const Preset* preset_by_name_or_number(std::string_view type) {
  const auto number = parse_number<std::uint32_t>(type);
  if (!number) return find_preset(means_copy(type) ? "f32" : type);
  const auto preset = std::ranges::find(all_presets(), *number, &Preset::file_type);
  return preset == all_presets().end() ? nullptr : &*preset;
}

/// As llama-quantize spells it, which for a number is the first of its names.
std::string type_in_file_name(std::string_view type, const Preset& preset) {
  if (!parse_number<std::uint32_t>(type)) return upper_case(type);
  return upper_case(preset.name.ends_with("_k_m") ? preset.name.substr(0, 4) : preset.name);
}

std::vector<std::string> tensor_type_rules(const LlamaQuantizeOptions& options) {
  std::vector<std::string> rules;
  for (const std::string& entry : options.tensor_types) {
    if (!entry.starts_with('@')) {
      rules.push_back(lower_case(entry));
      continue;
    }
    std::string text = InputFile(entry.substr(1)).contents(limits::kMiB);
    if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
    std::istringstream words(lower_case(text));
    for (std::string word; words >> word;) rules.push_back(word);
  }
  return rules;
}

/// In the order in which llama-quantize lets its flags decide.
Overrides overrides_for(const LlamaQuantizeOptions& options, const Preset& preset,
                        const GgufModel& model) {
  const auto has_tensor = [&](std::string_view name) {
    return std::ranges::count(model.tensors, name, &StoredTensor::name) != 0;
  };
  std::vector<std::string> rules;
  std::set<std::string_view> decided;
  const auto add = [&](std::string_view tensor, std::string_view type) {
    if (type.empty()) return;
    const std::string rule = fmt::format("^{}$={}", literal_expression(tensor), type);
    check_gguf_overrides(Overrides({&rule, 1}));
    if (has_tensor(tensor) && decided.insert(tensor).second) rules.push_back(rule);
  };
  if (options.leave_output_tensor) add("output.weight", "keep");
  add("token_embd.weight", options.token_embedding_type);
  add("output.weight", options.output_tensor_type);
  const bool has_blocks = codec_of(preset.base).kind == CodecKind::Block;
  const std::vector<std::string> given = tensor_type_rules(options);
  check_gguf_overrides(Overrides(given));
  if (has_blocks) rules.insert(rules.end(), given.begin(), given.end());
  add("per_layer_token_embd.weight", options.token_embedding_type);
  // A tied embedding is the output layer.
  if (has_blocks && !options.pure && !has_tensor("output.weight")) {
    add("token_embd.weight", options.output_tensor_type);
    add("per_layer_token_embd.weight", options.output_tensor_type);
  }
  return Overrides(rules);
}

void set_key(const std::string& text, GgufMetadata& metadata) {
  const std::size_t equals = text.find('=');
  const std::size_t colon = text.find(':', equals);
  const std::string key = text.substr(0, equals);
  if (key == "general.alignment" || key.starts_with("split.")) {
    fail(ErrorCode::InvalidArgument,
         "--override-kv cannot set {}, which describes the file's layout", key);
  }
  if (!key.empty() && key.size() <= limits::kNameBytes && colon != std::string::npos) {
    const std::string type = text.substr(equals + 1, colon - equals - 1);
    const std::string value = text.substr(colon + 1);
    const auto whole = parse_number<std::uint32_t>(value);
    const auto real = parse_number<float>(value);
    if (type == "str") return metadata.set(key, value);
    if (type == "int" && whole) return metadata.set(key, *whole);
    if (type == "float" && real) return metadata.set(key, *real);
    if (type == "bool" && (value == "true" || value == "false"))
      return metadata.set_flag(key, value == "true");
  }
  fail(ErrorCode::InvalidArgument,
       "--override-kv \"{}\" should be KEY=int:N with N from 0 to 4294967295, KEY=float:X, "
       "KEY=bool:true, KEY=bool:false or KEY=str:TEXT",
       text);
}

std::set<int> layers_to_prune(const LlamaQuantizeOptions& options) {
  std::set<int> layers;
  for (const std::string& list : options.prune_layers) {
    for (const std::string_view word : split(list, ',')) {
      const int layer = parse_number<int>(replaced(word, " ", "")).value_or(-1);
      if (layer < 0) {
        fail(ErrorCode::InvalidArgument,
             "--prune-layers is \"{}\", and should be layers' numbers, such as 20,21", list);
      }
      layers.insert(layer);
    }
  }
  return layers;
}

Report quantize_as_stock(const LlamaQuantizeOptions& options, const Context& context) {
  const Preset* found = preset_by_name_or_number(options.type);
  // It lists the names.
  const Preset& preset = found != nullptr ? *found : gguf_preset(options.type);
  if (!options.include_weights.empty() && !options.exclude_weights.empty())
    fail(ErrorCode::InvalidArgument, "give --include-weights or --exclude-weights, not both");
  LlamaQuantizeRecipe stock = {.copies = means_copy(options.type),
                               .pure = options.pure,
                               .may_requantize = options.allow_requantize,
                               .keeps_split = options.keep_split,
                               .included_weights = options.include_weights,
                               .excluded_weights = options.exclude_weights,
                               .pruned_layers = layers_to_prune(options)};
  for (const std::string& text : options.override_kv) set_key(text, stock.metadata);
  std::filesystem::path output = options.output;
  if (output.empty()) {
    output = std::filesystem::path(options.input).parent_path() /
             fmt::format("ggml-model-{}.gguf", type_in_file_name(options.type, preset));
  }
  const Overrides overrides =
      overrides_for(options, preset, open_language_model(options.input, context));
  return drive<GgufOutput>({.input = options.input,
                            .output = output,
                            .kind = ToGguf,
                            .overrides = stock.copies ? Overrides({}) : overrides,
                            .rungs = {{output, std::string(preset.name)}},
                            .llama_quantize = stock,
                            .imatrix = options.imatrix,
                            .dry_run = options.dry_run},
                           context);
}

}  // namespace

Report llama_quantize(const LlamaQuantizeOptions& options, const Context& context) {
  return run_command([&] { return quantize_as_stock(options, context); });
}

bool is_llama_quantize_type(const std::string& word) {
  return preset_by_name_or_number(word) != nullptr;
}

}  // namespace bitlathe
