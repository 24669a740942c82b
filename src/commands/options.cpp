#include "commands/options.h"

#include <fmt/ranges.h>

#include <set>

#include "commands/run_command.h"
#include "core/fail.h"
#include "core/memory.h"
#include "core/text.h"
#include "engine/size_allocation.h"
#include "files/io/limits.h"
#include "files/io/output_folder.h"
#include "files/io/paths.h"
#include "files/tensor_file/tensor_file.h"
#include "models/presets.h"
#include "outputs/gguf/gguf_plan.h"

namespace bitlathe {
namespace {

constexpr std::string_view kSchemeMark = "{scheme}";

std::vector<std::string> calibration_data(const QuantizeFileOptions& options) {
  return all_values(options.calibration, options.calibrations);
}

/// The first option given of those that say how a language model is run on text, if any is.
template <class Options>
std::string_view first_text_option(const Options& options) {
  if (options.tokens != 0) return "--tokens";
  if (options.context_tokens != 0) return "--context";
  return options.device.empty() ? "" : "--device";
}

std::size_t memory_limit(const std::string& max_memory) {
  return max_memory.empty() ? physical_memory_bytes() / 2
                            : parse_bytes(max_memory, "the memory limit");
}

template <class Options>
CalibrationRecipe recipe_with_data(const Options& options, std::vector<std::string> data) {
  if (options.context_tokens != 0 && (options.context_tokens < limits::kLeastChunkTokens ||
                                      options.context_tokens > limits::kChunkTokens)) {
    fail(ErrorCode::InvalidArgument, "--context is {}, and a chunk has from {} to {} tokens",
         options.context_tokens, limits::kLeastChunkTokens, limits::kChunkTokens);
  }
  return {std::move(data), options.tokens, options.context_tokens, memory_limit(options.max_memory),
          options.device};
}

template <class Options>
void check_data_options(const Options& options, bool runs_on_text) {
  calibration_recipe(options);
  const std::string_view given =
      options.max_memory.empty() ? first_text_option(options) : "--max-memory";
  if (runs_on_text || given.empty()) return;
  fail(ErrorCode::InvalidArgument,
       "{} applies only where --data gives text to a language model; leave it out", given);
}

void check_outputs(const QuantizeFileOptions& options, OutputKind kind) {
  struct Scope {
    std::string_view option;
    bool is_given;
    unsigned outputs;
  };
  const std::size_t sources = calibration_data(options).size();
  // clang-format off
  const Scope scopes[] = {
      {"an ONNX model",  has_ending(options.input, ".onnx"), ToOnnx},
      {"--validation",   !options.validation.empty(),        ToOnnx},
      {"--max-error",    options.max_error.has_value(),      ToOnnx},
      {"a metric",       options.metric != nullptr,          ToOnnx},
      {"--range",        !options.range.empty(),             ToOnnx},
      {"--granularity",  !options.granularity.empty(),       ToTensorFile | ToCheckpoint | ToOnnx},
      {"--lora",         !options.lora.empty(),              ToGguf},
      {"--mmproj",       !options.mmproj.empty(),            ToGguf},
      {"--imatrix",      !options.imatrix.empty(),           ToGguf},
      {"--smooth",       options.smooth,                     ToGguf | ToCheckpoint},
      {"--calibration",  sources != 0,                       ToGguf | ToCheckpoint | ToOnnx},
      {"a second --calibration", sources > 1,                ToGguf | ToCheckpoint},
      {"--tokens",       options.tokens != 0,                ToGguf | ToCheckpoint},
      {"--context",      options.context_tokens != 0,        ToGguf | ToCheckpoint},
      {"--device",       !options.device.empty(),            ToGguf | ToCheckpoint},
      {"a cluster",      options.cluster.workers != 0,       ToGguf},
      {"--effort",       !options.effort.empty(),            ToGguf | ToCheckpoint},
      {"--size",         !all_values(options.size, options.sizes).empty(), ToGguf | ToCheckpoint},
      {"--kv-cache",     !options.kv_cache.empty(),          ToCheckpoint},
      {"a second --size", all_values(options.size, options.sizes).size() > 1, ToGguf},
      {"a second --scheme", all_values(options.scheme, options.schemes).size() > 1, ToGguf},
      {"--split-size",   !options.split_size.empty(),        ToGguf | ToCheckpoint},
      {"--max-memory",   !options.max_memory.empty(),        ToGguf | ToCheckpoint},
  };
  constexpr std::pair<OutputKind, std::string_view> kNames[] = {
      {ToGguf, "GGUF output (language models, in a .gguf)"}, {ToTensorFile, "tensor files"}, {ToCheckpoint, "folders"},
      {ToOnnx, "ONNX output (.onnx)"}};
  // clang-format on
  for (const Scope& scope : scopes) {
    if (!scope.is_given || (scope.outputs & kind) != 0) continue;
    std::vector<std::string_view> names;
    for (const auto& [output, name] : kNames) {
      if ((scope.outputs & output) != 0) names.push_back(name);
    }
    fail(ErrorCode::InvalidArgument, "{} applies only to {}; leave it out, or change the output",
         scope.option, fmt::join(names, " and "));
  }
}

std::filesystem::path resolved(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::weakly_canonical(std::filesystem::absolute(path, ignored), ignored);
}

OutputKind output_kind(const std::filesystem::path& output) {
  if (has_ending(output, ".onnx")) return ToOnnx;
  if (const auto container = container_for(output))
    return container == Container::Gguf ? ToGguf : ToTensorFile;
  if (names_a_folder(output)) return ToCheckpoint;
  fail(ErrorCode::InvalidArgument,
       "the output's ending picks its format, and \"{}\" should end in .gguf, .onnx, "
       ".safetensors, .npz or .npy, or be a folder",
       output.string());
}

std::vector<Rung> rungs_for(const QuantizeFileOptions& options) {
  std::vector<std::string> schemes = all_values(options.scheme, options.schemes);
  const std::vector<std::string> sizes = all_values(options.size, options.sizes);
  if (schemes.empty() && sizes.empty()) schemes.emplace_back();
  const std::string pattern = options.output.string();
  if (schemes.size() + sizes.size() > 1 && !contains(pattern, kSchemeMark)) {
    fail(ErrorCode::InvalidArgument,
         "each --scheme and --size makes a file, so give one, or put {0} in the output's name: -o "
         "'NAME-{0}.gguf'",
         kSchemeMark);
  }
  std::vector<Rung> rungs;
  for (const std::string& scheme : schemes) {
    // The Hub and Ollama look for capitals.
    const std::string name(gguf_preset(scheme).name);
    rungs.push_back({replaced(pattern, kSchemeMark, upper_case(name)), name});
  }
  for (const std::string& size : sizes) {
    parse_size(size, 0);
    rungs.push_back({replaced(pattern, kSchemeMark, replaced(size, " ", "")), "", size});
  }
  std::set<std::filesystem::path> taken;
  for (const Rung& rung : rungs) {
    if (taken.insert(rung.output).second) continue;
    fail(ErrorCode::InvalidArgument, "{} is asked for twice; give each scheme and size once",
         rung.output.string());
  }
  return rungs;
}

}  // namespace

std::vector<std::string> all_values(const std::string& first, std::vector<std::string> all) {
  if (all.empty() || all.front() != first) all.insert(all.begin(), first);
  std::erase(all, "");
  return all;
}

Recipe recipe_for(const QuantizeFileOptions& options) {
  const auto refuse = [](bool clash, std::string_view message) {
    if (clash) fail(ErrorCode::InvalidArgument, "{}", message);
  };
  std::vector<std::string> data = calibration_data(options);
  const bool is_calibrated = !data.empty() || !all_values(options.size, options.sizes).empty();
  refuse(options.dry_run && !options.report.empty(),
         "a dry run writes nothing; leave out --report or --dry-run");
  const OutputKind kind = output_kind(options.output);
  check_outputs(options, kind);
  const std::vector<Rung> rungs = kind == ToGguf ? rungs_for(options) : std::vector<Rung>();
  const bool is_ladder = kind == ToGguf && contains(options.output.string(), kSchemeMark);
  refuse(
      is_calibrated && !options.imatrix.empty(),
      "--calibration and --size measure all that an imatrix holds, and more; leave out --imatrix");
  refuse(
      !is_calibrated && !first_text_option(options).empty(),
      fmt::format("{} applies to calibration; give --calibration too", first_text_option(options)));
  refuse(!options.effort.empty() && options.effort != "default" && options.effort != "high",
         fmt::format("--effort is \"{}\", and should be default or high", options.effort));
  refuse(options.effort == "high" && !is_calibrated,
         "--effort applies to calibration; give --calibration too");
  refuse(options.smooth && !is_calibrated && kind == ToCheckpoint,
         "--smooth goes by the sizes of the model's activations; give --calibration too");
  refuse(
      options.smooth && !is_calibrated && options.imatrix.empty(),
      "--smooth goes by the sizes of the model's activations; give --calibration or --imatrix too");
  refuse(!options.kv_cache.empty() && lower_case(options.kv_cache) != "fp8",
         fmt::format("--kv-cache is \"{}\", and should be fp8", options.kv_cache));
  refuse(!options.kv_cache.empty() && !is_calibrated,
         "--kv-cache measures the model's keys and values; give --calibration too");
  refuse(
      options.cluster.workers != 0 && (!is_calibrated || !options.cluster.run),
      "a cluster shares the work of calibration; give `calibration` or `size`, and a way to run");
  const auto is_projector = [&](const Rung& rung) {
    return resolved(rung.output) == resolved(options.mmproj);
  };
  refuse(
      !options.mmproj.empty() &&
          (!has_ending(options.mmproj, ".gguf") || std::ranges::any_of(rungs, is_projector)),
      "--mmproj names a second file to write, so it must end in .gguf and differ from the output");
  refuse(!(options.max_error.value_or(0) >= 0),
         "--max-error is a share of the output, such as 0.05, or inf for no limit");
  refuse(options.max_error && !is_calibrated && options.validation.empty() && !options.metric,
         "--max-error needs samples to measure on; pass --calibration or --validation");

  Recipe recipe = {.input = options.input,
                   .output = options.output,
                   .kind = kind,
                   .overrides = Overrides(options.overrides),
                   .rungs = rungs,
                   .adapters = options.lora,
                   .projector = options.mmproj,
                   .imatrix = options.imatrix,
                   .cluster = options.cluster,
                   .validation = options.validation,
                   .max_error = options.max_error,
                   .metric = options.metric,
                   .is_ladder = is_ladder,
                   .smooths = options.smooth,
                   .scales_kv_cache = !options.kv_cache.empty(),
                   .locates_loss = is_web_page(options.report) && !is_ladder,
                   .replaces_folder = options.force,
                   .dry_run = options.dry_run};
  if (kind != ToGguf) {
    for (const std::string& scheme : all_values(options.scheme, options.schemes))
      recipe.scheme = scheme;
    for (const std::string& size : all_values(options.size, options.sizes)) recipe.size = size;
  } else {
    recipe.output = rungs.front().output.parent_path() / options.output.filename();
  }
  if (!options.split_size.empty())
    recipe.part_bytes = std::max<std::size_t>(parse_bytes(options.split_size, "--split-size"), 1);
  if (!options.granularity.empty()) recipe.granularity = Granularity::parse(options.granularity);
  if (!options.range.empty()) recipe.range = RangeMethod::parse(options.range);
  if (data.empty()) data.emplace_back(kOwnText);
  CalibrationRecipe calibration = recipe_with_data(options, std::move(data));
  calibration.adds_own_text = options.effort == "high";
  if (is_calibrated) recipe.calibration = std::move(calibration);
  return recipe;
}

CalibrationRecipe calibration_recipe(const CompareFilesOptions& options) {
  return recipe_with_data(options, {options.data});
}

CalibrationRecipe calibration_recipe(const CalibrateFileOptions& options) {
  return recipe_with_data(options, {options.data});
}

void check_text_options(const CompareFilesOptions& options, bool runs_on_text) {
  check_data_options(options, runs_on_text);
}

void check_text_options(const CalibrateFileOptions& options, bool runs_on_text) {
  check_data_options(options, runs_on_text);
}

}  // namespace bitlathe
