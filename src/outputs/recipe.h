#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "bitlathe/calibration.h"
#include "bitlathe/cluster.h"
#include "calibrate/text_source.h"
#include "engine/overrides.h"
#include "files/gguf/gguf_metadata.h"

namespace bitlathe {

/// Bits, so that a set of them is their sum.
enum OutputKind : unsigned { ToGguf = 1, ToTensorFile = 2, ToCheckpoint = 4, ToOnnx = 8 };

/// One GGUF model to write. A ladder has several, from one input.
struct Rung {
  std::filesystem::path output;
  /// A preset's name, or else a size as SizeTarget takes it.
  std::string scheme = {};
  std::string size = {};
};

/// What llama-quantize's command line can ask for, and that of `quantize` cannot.
struct LlamaQuantizeRecipe {
  bool copies = false;
  bool pure = false;
  bool may_requantize = false;
  bool keeps_split = false;
  /// Parts of the names of the imatrix's entries. One of the two is empty.
  std::vector<std::string> included_weights = {};
  std::vector<std::string> excluded_weights = {};
  GgufMetadata metadata = {};
  std::set<int> pruned_layers = {};
};

/// What `quantize` is asked to do. It holds only what applies to its output.
struct Recipe {
  std::string input;
  /// For a ladder this is no file, but names the folder of its work.
  std::filesystem::path output;
  OutputKind kind = ToTensorFile;
  /// Outside GGUF. Empty for the output's default. Each output has its own names.
  std::string scheme = {};
  /// For a folder, in place of the scheme.
  std::string size = {};
  std::optional<Granularity> granularity = {};
  Overrides overrides = Overrides({});

  /// For GGUF, one or more. Presets come before sizes.
  std::vector<Rung> rungs = {};
  /// The most in one part of a split model; 0 for one file.
  std::size_t part_bytes = 0;
  std::optional<LlamaQuantizeRecipe> llama_quantize = {};
  std::vector<std::string> adapters = {};
  /// Where the vision projector goes, if it is wanted.
  std::filesystem::path projector = {};

  std::filesystem::path imatrix = {};
  std::optional<CalibrationRecipe> calibration = {};
  Cluster cluster = {};
  std::filesystem::path validation = {};
  std::optional<double> max_error = {};
  std::function<double(const std::filesystem::path&)> metric = {};
  std::optional<RangeMethod> range = {};

  /// The report then has a row for each rung, even if there is only one.
  bool is_ladder = false;
  bool smooths = false;
  bool scales_kv_cache = false;
  bool locates_loss = false;
  bool replaces_folder = false;
  bool dry_run = false;
};

}  // namespace bitlathe
