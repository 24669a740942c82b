#include "models/sources/source_format.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "files/io/paths.h"
#include "models/sources/release.h"

namespace bitlathe {
namespace {

using QuantMethod = SourceFormat::Method;

constexpr std::string_view kFloatRoute = "start from the F32, F16 or BF16 checkpoint";
constexpr ScaleBlock kDeepSeekBlock = {128, 128};
constexpr ScaleBlock kMicroscalingBlock = {1, 32};

/// Null and missing values pass.
void require_readable(const Json& setting, std::initializer_list<std::string_view> readable) {
  if (!setting || std::ranges::count(readable, setting.text()) != 0) return;
  setting.refuse(
      ErrorCode::Unsupported,
      fmt::format("the checkpoint is already quantized, and bitlathe reads only {}, so {}",
                  fmt::join(readable.begin(), readable.end(), ", "), kFloatRoute));
}

void require_unused(const Json& setting, std::string_view what) {
  if (setting.members().empty()) return;
  setting.refuse(ErrorCode::Unsupported,
                 fmt::format("bitlathe cannot undo {}, so {}", what, kFloatRoute));
}

ScaleBlock read_block(const Json& setting) {
  const std::vector<Json> sizes = setting.items();
  if (sizes.size() != 2) setting.refuse(ErrorCode::BadFile, "two sizes are needed");
  return {sizes[0].count(1, kLargestSize), sizes[1].count(1, kLargestSize)};
}

void require_compressed_format(const Json& format) {
  require_readable(format, {"dense", "float-quantized", "int-quantized", "naive-quantized",
                            "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized",
                            "mxfp8-quantized", "mixed-precision"});
}

void read_weight_scheme(const Json& weights, SourceFormat& format) {
  require_readable(weights["type"], {"int", "float"});
  require_readable(weights["strategy"], {"tensor", "channel", "group", "tensor_group", "block"});
  if (weights["sub_block_structure"]) {
    weights["sub_block_structure"].refuse(
        ErrorCode::Unsupported,
        fmt::format("bitlathe cannot read blocks within blocks, so {}", kFloatRoute));
  }
  const int bits = weights["num_bits"] ? static_cast<int>(weights["num_bits"].count(1, 8)) : 8;
  if (weights["type"].text_or("int") == "int") {
    format.integers.push_back({bits, weights["symmetric"].flag_or(true)});
  } else if (bits != 4 && bits != 8) {
    weights["num_bits"].refuse(
        ErrorCode::Unsupported,
        fmt::format("bitlathe reads floats of 4 and 8 bits, so {}", kFloatRoute));
  }
  // A group size of -1 stands for the whole row.
  if (weights["group_size"].number_or(-1) > 0) {
    format.blocks.push_back({1, weights["group_size"].count(1, kLargestSize)});
  }
  if (weights["block_structure"]) format.blocks.push_back(read_block(weights["block_structure"]));
}

/// Other kinds of input are left in float.
void read_input_scheme(const Json& group, std::string_view layout, SourceFormat& format) {
  const Json weights = group["weights"];
  const Json inputs = group["input_activations"];
  const bool is_float = inputs["type"].text_or("int") == "float";
  const double bits = inputs["num_bits"].number_or(8);
  const std::string_view strategy = inputs["strategy"].text_or("tensor");
  ScaleRule rule;
  if (bits == 4 && is_float) {
    rule.scheme = {strategy == "tensor_group" ? DType::NVFP4 : DType::MXFP4};
  } else if (bits == 8) {
    rule.scheme.dtype = is_float ? DType::Fp8E4M3 : DType::QInt8;
    if (strategy == "token") rule.scheme.granularity = Granularity::per_channel();
    if (strategy == "group")
      rule.scheme.granularity = Granularity::per_group(inputs["group_size"].count(1, kLargestSize));
    if (!is_float && !inputs["symmetric"].flag_or(true)) rule.scheme.mapping = Mapping::Affine;
    rule.uses_lowest_code = !is_float && rule.scheme.mapping == Mapping::Symmetric;
  } else {
    return;
  }
  const bool is_dynamic = inputs["dynamic"].is_flag() && inputs["dynamic"].flag();
  format.inputs.push_back(
      {weights["type"].text_or("int") == "float",
       weights["num_bits"] ? static_cast<int>(weights["num_bits"].count(1, 8)) : 8,
       layout == "pack-quantized", weights["strategy"].text_or("") == "block", rule, !is_dynamic});
}

void read_compressed_tensors(const Json& settings, SourceFormat& format) {
  require_compressed_format(settings["format"]);
  require_readable(settings["sparsity_config"]["format"], {"dense"});
  require_unused(settings["transform_config"], "rotations and other transforms");
  require_unused(settings["moe_sparsity_config"], "the pruning of experts");
  for (const auto& [name, group] : settings["config_groups"].members()) {
    require_compressed_format(group["format"]);
    if (!group["weights"]) continue;
    read_weight_scheme(group["weights"], format);
    if (group["input_activations"])
      read_input_scheme(group, group["format"].text_or(settings["format"].text_or("")), format);
  }
  format.pads_words = is_released_before(settings["version"].text_or("0.18"), {0, 18});
  format.may_be_uncompressed = settings["quantization_status"].text_or("") != "compressed" ||
                               settings["format"].text_or("") == "dense";
}

void read_model_opt(const Json& settings, SourceFormat& format) {
  const auto require_algorithm = [](const Json& layers) {
    require_readable(layers["quant_algo"], {"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO",
                                            "MXFP8", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"});
  };
  const Json inner = settings["quantization"] ? settings["quantization"] : settings;
  require_algorithm(inner);
  for (const auto& [name, layer] : inner["quantized_layers"].members()) require_algorithm(layer);
  format.blocks = {kDeepSeekBlock, kMicroscalingBlock};
}

QuantMethod method_of(const Json& settings) {
  const Json method = settings["quant_method"];
  if (!method) {
    if (settings["producer"]["name"].text_or("") == "modelopt" || settings["quant_algo"]) {
      return QuantMethod::ModelOpt;
    }
    // Checkpoints that are only sparse name no method.
    if (settings["sparsity_config"]) return QuantMethod::CompressedTensors;
    const bool is_bitsandbytes = settings.has("load_in_4bit") || settings.has("load_in_8bit");
    settings.refuse(ErrorCode::Unsupported,
                    fmt::format("the checkpoint is already quantized, by {}, so {}",
                                is_bitsandbytes ? "bitsandbytes"
                                                : "a tool that gives no quant_method (as MLX does)",
                                kFloatRoute));
  }
  require_readable(method, {"fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "compressed-tensors", "modelopt",
                            "modelopt_fp4", "modelopt_mixed"});
  if (method.text().starts_with("modelopt")) return QuantMethod::ModelOpt;
  if (method.text() == "compressed-tensors") return QuantMethod::CompressedTensors;
  return method.text() == "mxfp4" ? QuantMethod::Mxfp4 : QuantMethod::Fp8;
}

}  // namespace

std::optional<SourceFormat> read_compressed_tensors_format(const std::filesystem::path& folder) {
  SourceFormat format = {QuantMethod::CompressedTensors, folder / "config.json"};
  if (!is_present(format.file)) return std::nullopt;
  const Json settings = Json::read(format.file)["quantization_config"];
  if (settings["quant_method"].text_or("") != "compressed-tensors") return std::nullopt;
  read_compressed_tensors(settings, format);
  return format;
}

std::optional<SourceFormat> read_source_format(const ModelConfig& config) {
  std::filesystem::path file = config.folder() / "config.json";
  Json settings = config.top()["quantization_config"];
  if (!settings) settings = config["quantization_config"];
  if (!settings) settings = config.top()["compression_config"];
  if (settings.members().empty()) {
    file.replace_filename(kModelOptConfigName);
    if (!is_present(file)) return std::nullopt;
    SourceFormat format = {QuantMethod::ModelOpt, file};
    read_model_opt(Json::read(file), format);
    return format;
  }

  SourceFormat format = {method_of(settings), file};
  if (format.method == QuantMethod::CompressedTensors) read_compressed_tensors(settings, format);
  if (format.method == QuantMethod::ModelOpt) read_model_opt(settings, format);
  if (format.method == QuantMethod::Fp8) {
    const Json block = settings["weight_block_size"];
    format.blocks = {block                                        ? read_block(block)
                     : settings["quant_method"].text() == "mxfp8" ? kMicroscalingBlock
                                                                  : kDeepSeekBlock};
  }
  return format;
}

}  // namespace bitlathe
