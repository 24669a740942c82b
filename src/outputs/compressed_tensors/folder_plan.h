// Which modules of a checkpoint get which scheme, within what transformers and vLLM can load.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "engine/plan.h"
#include "files/tensor_file/tensor_file.h"
#include "models/compressed_tensors/checkpoint_config.h"
#include "models/compressed_tensors/quantization_config.h"
#include "outputs/recipe.h"

namespace bitlathe {

/// Tensors that must have one scheme: those that vLLM joins into one matrix, or all the experts.
struct SchemeUnit {
  std::vector<std::size_t> tensors;
  /// Empty for float. `scheme` is what their shapes allow of `wanted`.
  std::optional<FolderScheme> wanted;
  std::optional<FolderScheme> scheme;
  std::string reason;
  /// No override decides it.
  bool is_free = true;
};

struct FolderJob {
  /// Throws unless the result would load.
  FolderJob(const Recipe& settings, TensorFile opened, const FolderScheme& usual);

  /// Gives the unit `wanted`, with smaller groups or a wider type if its rows need that.
  void assign(SchemeUnit& unit, const std::optional<FolderScheme>& wanted) const;
  /// Its tensors point into `file`, and are not yet laid out.
  [[nodiscard]] Plan plan() const;
  [[nodiscard]] std::string config_text() const;

  const Recipe& recipe;
  std::filesystem::path folder;
  CheckpointConfig config;
  TensorFile file;
  /// One for each tensor. It is empty if that is no weight matrix.
  std::vector<std::optional<FolderModule>> modules = {};
  std::vector<SchemeUnit> units = {};
  std::vector<std::string> warnings = {};

 private:
  void find_modules();
  void find_units(const FolderScheme& usual);
  void require_loadable() const;
  [[nodiscard]] bool needs_bf16() const;
};

}  // namespace bitlathe
