#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "bitlathe/calibration.h"
#include "bitlathe/cluster.h"
#include "calibrate/text_source.h"
#include "engine/overrides.h"

namespace bitlathe {

/// What `quantize` is asked to do. It holds only what applies to its output.
struct Recipe {
  std::string input;
  std::filesystem::path output;
  /// Empty for the output's default. Each output has its own names.
  std::string scheme = {};
  std::optional<Granularity> granularity = {};
  Overrides overrides = Overrides({});
  /// In place of a scheme, as SizeTarget takes it.
  std::string size = {};
  std::vector<std::string> adapters = {};
  /// Where the vision projector goes, if it is wanted.
  std::filesystem::path projector = {};

  std::filesystem::path imatrix = {};
  std::optional<CalibrationRecipe> calibration = {};
  Cluster cluster = {};
  std::filesystem::path validation = {};
  std::optional<double> max_error = {};
  std::optional<RangeMethod> range = {};

  bool smooths = false;
  bool locates_loss = false;
  bool replaces_folder = false;
  bool dry_run = false;
};

}  // namespace bitlathe
