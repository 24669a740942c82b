#include "models/compressed_tensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <utility>

#include "codecs/codec.h"
#include "codecs/scaled.h"
#include "core/fail.h"
#include "core/text.h"
#include "files/io/json.h"
#include "files/io/paths.h"
#include "models/roles.h"

namespace bitlathe {
namespace {

namespace fs = std::filesystem;

/// Their layers are transformers' Conv1D.
constexpr std::string_view kConv1dModels[] = {"gpt2", "openai-gpt", "imagegpt",
                                              "decision_transformer"};
constexpr std::string_view kWeightEndings[] = {
    ".safetensors", ".index.json", ".bin",     ".pt", ".pth",    ".ckpt", ".gguf", ".onnx",
    ".onnx_data",   ".h5",         ".msgpack", ".ot", ".tflite", ".npz",  ".npy"};

bool is_among(std::string_view name, const auto& names) {
  return std::ranges::find(names, name) != std::end(names);
}

std::string escaped(std::string_view text) {
  std::string pattern;
  for (const char c : text) {
    if (contains(R"(.^$*+?()[]{}|\)", {&c, 1})) pattern += '\\';
    pattern += c;
  }
  return pattern;
}

/// Expressions that match these modules alone, one for each name that repeats through the layers.
/// The base model's name is left open, since it depends on the class that loads the checkpoint.
std::vector<std::string> targets_for(const std::vector<std::string>& modules,
                                     std::string_view model_type) {
  std::map<std::pair<std::string, std::string>, std::vector<std::string_view>> layers;
  for (const std::string& module : modules) {
    LayeredName name(within_base_model(module, model_type));
    if (name.number.empty()) {
      // Outside the layers, modules differ in their last part.
      name.number = name.head.substr(name.head.rfind('.') + 1);
      name.head.remove_suffix(name.number.size());
    }
    layers[{escaped(name.head), escaped(name.tail)}].push_back(name.number);
  }
  std::vector<std::string> targets;
  for (const auto& [around, indices] : layers) {
    std::vector<std::string> choices(indices.size());
    std::ranges::transform(indices, choices.begin(), escaped);
    targets.push_back(json_quoted(fmt::format(R"(re:(\w+\.)?{}({}){}$)", around.first,
                                              fmt::join(choices, "|"), around.second)));
  }
  return targets;
}

std::string_view format_for(const Scheme& scheme) {
  return scheme.dtype == DType::Fp8E4M3 ? "float-quantized" : "pack-quantized";
}

std::string describe_group(std::size_t number, const Scheme& scheme,
                           const std::vector<std::string>& targets) {
  const Granularity& granularity = scheme.granularity;
  const ScaledFormat& format = *codec_of(scheme.dtype).scaled;
  const std::string strategy =
      granularity.kind == Granularity::Kind::Group
          ? fmt::format(R"("group", "group_size": {})", granularity.group_size)
          : json_quoted(granularity.name());
  return fmt::format(R"(
      "group_{}": {{
        "format": "{}",
        "weights": {{"num_bits": {}, "type": "{}", "symmetric": true, "dynamic": false, "strategy": {}}},
        "input_activations": null,
        "targets": [
          {}
        ]
      }})",
                     number, format_for(scheme), format.bits, format.is_integer() ? "int" : "float",
                     strategy, fmt::join(targets, ",\n          "));
}

}  // namespace

CheckpointConfig::CheckpointConfig(const fs::path& folder) : folder_(folder) {
  const fs::path path = folder / "config.json";
  if (!is_present(path)) {
    fail(
        ErrorCode::BadFile,
        "a folder as output is a compressed-tensors checkpoint, which needs {}; for tensors alone, "
        "end the output in .safetensors",
        path.string());
  }
  const Json config = Json::read(path);
  model_type_ = config["model_type"].text();
  if (const Json quantization = config["quantization_config"]) {
    quantization.refuse(ErrorCode::Unsupported, "start from the model in f16, bf16 or f32");
  }
  if (is_among(model_type_, kConv1dModels)) {
    config["model_type"].refuse(ErrorCode::Unsupported,
                                "its layers are Conv1D, which compressed-tensors cannot hold; "
                                "write a .gguf, or call bitlathe.quantize(model) in Python");
  }
  const std::string_view dtype = config["dtype"].text_or(config["torch_dtype"].text_or(""));
  if (dtype == "bfloat16") dtype_ = DType::BF16;
  if (dtype == "float16") dtype_ = DType::F16;
  const InputFile file(path);
  text_ = file.contents(file.size());
}

std::string CheckpointConfig::with_quantization(
    const std::map<std::string, Scheme>& modules) const {
  std::map<std::string, std::vector<std::string>> by_scheme;
  std::set<std::string_view> formats;
  for (const auto& [name, scheme] : modules) {
    by_scheme[scheme.name()].push_back(name);
    formats.insert(format_for(scheme));
  }
  std::vector<std::string> groups;
  groups.reserve(by_scheme.size());
  for (const auto& [scheme, names] : by_scheme) {
    groups.push_back(
        describe_group(groups.size(), modules.at(names[0]), targets_for(names, model_type_)));
  }
  // The rest stays as it was written, less any byte order mark, which transformers would refuse.
  const std::size_t start = text_.find('{');
  const std::size_t end = text_.find_last_not_of(" \t\r\n", text_.rfind('}') - 1) + 1;
  return fmt::format(R"({},
  "quantization_config": {{
    "quant_method": "compressed-tensors",
    "format": "{}",
    "quantization_status": "compressed",
    "ignore": [],
    "config_groups": {{{}
    }}
  }}
}}
)",
                     text_.substr(start, end - start),
                     formats.size() == 1 ? *formats.begin() : "mixed-precision",
                     fmt::join(groups, ","));
}

std::vector<fs::path> CheckpointConfig::other_files() const {
  std::vector<fs::path> files;
  for (const fs::path inside : {"", "additional_chat_templates"}) {
    for (const fs::path& file : files_ending_in(folder_ / inside, "")) {
      const auto ends = [&](std::string_view ending) { return has_ending(file, ending); };
      if (is_present(file) && !is_folder(file) && file.filename() != "config.json" &&
          std::ranges::none_of(kWeightEndings, ends)) {
        files.push_back(inside / file.filename());
      }
    }
  }
  return files;
}

}  // namespace bitlathe
