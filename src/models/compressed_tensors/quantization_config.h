// The part of config.json that says which modules are quantized, and how.
//
// Loaders rename modules, each in its own way, and a module that the config misses gets random
// weights. So the usual scheme goes by the class Linear, and exceptions by as little of a name as
// tells it apart.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "models/compressed_tensors/folder_scheme.h"
#include "models/roles.h"

namespace bitlathe {

/// A module that has a matrix.
struct FolderModule {
  std::string name;
  ModuleKind kind;
  /// See tower_word.
  std::string_view tower = {};
  /// Empty if it stays float.
  std::optional<FolderScheme> scheme = {};
};

/// As JSON. All experts have one scheme.
std::string describe_quantization(std::span<const FolderModule> modules,
                                  std::string_view model_type, bool scales_kv_cache);

}  // namespace bitlathe
