#include "models/compressed_tensors/checkpoint_config.h"

#include <fmt/ranges.h>

#include <vector>

#include "core/fail.h"
#include "files/io/paths.h"

namespace bitlathe {

CheckpointConfig::CheckpointConfig(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "config.json";
  if (!is_present(path)) {
    fail(ErrorCode::BadFile,
         "a folder as output is a checkpoint, which needs {}; for tensors alone, end the output in "
         ".safetensors",
         path.string());
  }
  config_ = Json::read(path);
}

LoaderLimits CheckpointConfig::limits() const {
  return {model_type().text(), config_["text_config"]["model_type"].text_or("")};
}

void CheckpointConfig::require_quantizable() const {
  for (const Json& settings : {config_, config_["text_config"]}) {
    if (const Json quantization = settings["quantization_config"])
      quantization.refuse(ErrorCode::Unsupported, "start from the model in f16, bf16 or f32");
  }
  if (const std::string_view obstacle = limits().obstacle; !obstacle.empty()) {
    model_type().refuse(ErrorCode::Unsupported,
                        fmt::format("{}, which compressed-tensors cannot describe; write a .gguf, "
                                    "or call bitlathe.quantize(model) in Python",
                                    obstacle));
  }
}

bool CheckpointConfig::may_tie_embeddings() const {
  return config_["tie_word_embeddings"].flag_or(
      config_["text_config"]["tie_word_embeddings"].flag_or(true));
}

DType CheckpointConfig::loaded_type(DType stored) const {
  const std::string_view dtype = config_["dtype"].text_or(config_["torch_dtype"].text_or(""));
  if (dtype == "bfloat16") return DType::BF16;
  if (dtype == "float16") return DType::F16;
  return stored == DType::F64 ? DType::F32 : stored;
}

std::string CheckpointConfig::with_quantization(std::string_view quantization,
                                                std::string_view dtype) const {
  std::vector<std::string> members;
  for (const auto& [key, value] : config_.members()) {
    const bool is_replaced = !dtype.empty() && (key == "dtype" || key == "torch_dtype");
    if (key != "quantization_config" && !is_replaced)
      members.push_back(json_quoted(key) + ": " + value.dump(Json::NonFinite::Named));
  }
  if (!dtype.empty()) members.push_back(fmt::format(R"("dtype": "{}")", dtype));
  if (!quantization.empty())
    members.push_back(fmt::format(R"("quantization_config": {})", quantization));
  return fmt::format("{{\n  {}\n}}\n", fmt::join(members, ",\n  "));
}

}  // namespace bitlathe
