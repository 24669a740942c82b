// A Hugging Face checkpoint, presented as the GGUF model that llama.cpp would run.
#pragma once

#include <filesystem>
#include <functional>
#include <vector>

#include "models/open_model.h"

namespace bitlathe {

struct CheckpointRequest {
  /// Whether to convert the vision tower too. Its tensors have the types to be written.
  bool projector = false;
  /// Called once the config and the tokenizer have been accepted, and before any weights are
  /// looked for.
  std::function<void()> fetch_weights = {};
  /// Folders of PEFT adapters to merge, in order, after any that lies beside the checkpoint.
  std::vector<std::filesystem::path> adapters = {};
  /// If there are any, they stand in for the folder's own.
  std::vector<StoredTensor> tensors = {};
};

/// Tensors stay in the checkpoint's files until they are read. All warnings are the text model's.
LanguageModel read_checkpoint(const std::filesystem::path& folder,
                              const CheckpointRequest& request = {});

}  // namespace bitlathe
