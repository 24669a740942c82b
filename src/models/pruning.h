// Dropping whole layers from a language model. Those that remain are numbered anew.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "files/gguf/gguf.h"

namespace bitlathe {

/// Empty for a tensor of a dropped layer.
std::optional<std::string> name_after_pruning(const std::string& name,
                                              const std::set<int>& dropped);

/// Changes the tensors alone, because presets go by the model's first depth. Gives the metadata
/// that must then change.
std::vector<GgufEntry> prune_layers(GgufModel& model, const std::set<int>& dropped);

}  // namespace bitlathe
