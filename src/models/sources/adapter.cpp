#include "models/sources/adapter.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "codecs/codec.h"
#include "core/fail.h"
#include "core/text.h"
#include "files/io/paths.h"
#include "files/safetensors/safetensors.h"

namespace bitlathe {
namespace {

namespace fs = std::filesystem;

struct AdapterPart {
  std::string_view ending;
  std::optional<StoredTensor> AdaptedModule::* place;
};

constexpr AdapterPart kAdapterParts[] = {
    {".lora_A.weight", &AdaptedModule::a},
    {".lora_B.weight", &AdaptedModule::b},
    {".lora_embedding_A", &AdaptedModule::a},
    {".lora_embedding_B", &AdaptedModule::b},
    {".lora_B.bias", &AdaptedModule::b_bias},
    {".lora_magnitude_vector", &AdaptedModule::magnitudes},
    {".lora_magnitude_vector.weight", &AdaptedModule::magnitudes},
    {".token_adapter.trainable_tokens_delta", &AdaptedModule::token_rows}};

std::vector<StoredTensor> read_adapter_tensors(const fs::path& folder) {
  const fs::path file = folder / kAdapterWeightsName;
  if (!is_present(file)) {
    fail(ErrorCode::BadFile,
         "{} has no {}; if the adapter is a pickle ({}), load it in PEFT and call "
         "save_pretrained, which writes safetensors",
         folder.string(), kAdapterWeightsName, kAdapterPickleName);
  }
  std::vector<StoredTensor> tensors = read_safetensors(file).tensors;
  if (tensors.empty()) {
    fail(ErrorCode::BadFile, "{} holds no tensors; save the adapter again", file.string());
  }
  for (const StoredTensor& tensor : tensors) {
    if (codec_of(tensor.meta.dtype()).kind == CodecKind::Float && tensor.meta.numel() != 0)
      continue;
    fail(ErrorCode::Unsupported,
         "{}: \"{}\" is {}; save the adapter again, with its weights as F32, F16 or BF16",
         file.string(), tensor.name,
         tensor.meta.numel() == 0 ? "empty" : dtype_name(tensor.meta.dtype()));
  }
  return tensors;
}

void add_whole_tensor(const std::string& name, StoredTensor tensor, Adapter& adapter) {
  tensor.name = name;
  for (const char* wrapper :
       {".base_layer.", ".token_adapter.", ".original_module.", ".modules_to_save."}) {
    tensor.name = replaced(tensor.name, wrapper, ".");
  }
  const std::string_view module = std::string_view(name).substr(0, name.rfind('.'));
  const bool is_copy =
      contains(name, ".modules_to_save.") || adapter.config.lists("modules_to_save", module);
  const bool stays_tied =
      adapter.config["ensure_weight_tying"].flag_or(false) && !contains(name, ".original_module.");
  // A copy that stays tied must come after the original that it was made from.
  if (is_copy && !stays_tied) {
    adapter.copied.push_back(std::move(tensor));
  } else {
    adapter.overwritten.insert(is_copy ? adapter.overwritten.end() : adapter.overwritten.begin(),
                               std::move(tensor));
  }
}

bool is_same_folder(const fs::path& a, const fs::path& b) {
  std::error_code ignored;
  return fs::equivalent(a, b, ignored);
}

}  // namespace

Adapter::Adapter(const fs::path& adapter_folder) : folder(adapter_folder), config(adapter_folder) {
  constexpr std::string_view kPrefix = "base_model.model.";
  for (StoredTensor& tensor : read_adapter_tensors(folder)) {
    const std::string name =
        tensor.name.substr(tensor.name.starts_with(kPrefix) ? kPrefix.size() : 0);
    const auto* const part = std::ranges::find_if(
        kAdapterParts, [&](const AdapterPart& known) { return name.ends_with(known.ending); });
    if (part == std::end(kAdapterParts)) {
      add_whole_tensor(name, std::move(tensor), *this);
      continue;
    }
    AdaptedModule& module = modules[name.substr(0, name.size() - part->ending.size())];
    if (module.*part->place) {
      fail(ErrorCode::BadFile, "{} has \"{}\" twice, under two names", folder.string(), name);
    }
    module.*part->place = std::move(tensor);
    module.is_embedding |= contains(part->ending, "embedding");
  }
}

std::vector<Adapter> open_adapters(const fs::path& checkpoint, std::span<const fs::path> folders,
                                   std::vector<std::string>& warnings) {
  std::vector<Adapter> adapters;
  const auto is_checkpoint = [&](const fs::path& named) {
    return is_same_folder(named, checkpoint);
  };
  if (is_present(checkpoint / kAdapterConfigName) && std::ranges::none_of(folders, is_checkpoint)) {
    if (is_present(checkpoint / kAdapterWeightsName) ||
        is_present(checkpoint / kAdapterPickleName)) {
      adapters.emplace_back(checkpoint);
      warnings.push_back(fmt::format(
          "the adapter beside the checkpoint is merged, as transformers would load it; if the "
          "weights hold it already, move {} away",
          kAdapterConfigName));
    } else {
      warnings.push_back(fmt::format("the checkpoint has {} but no {}, so nothing of it is merged",
                                     kAdapterConfigName, kAdapterWeightsName));
    }
  }
  for (const fs::path& folder : folders) adapters.emplace_back(folder);
  for (const Adapter& adapter : adapters) {
    std::ranges::move(adapter.config.warnings(), std::back_inserter(warnings));
  }
  return adapters;
}

}  // namespace bitlathe
