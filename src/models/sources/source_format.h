// How a checkpoint says that its weights are quantized.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "models/model_config.h"
#include "models/sources/dequantized.h"
#include "rounding/scale_rule.h"

namespace bitlathe {

inline constexpr std::string_view kModelOptConfigName = "hf_quant_config.json";

/// Which tensors a scheme applies to is not kept: their types and shapes tell that, and do not
/// depend on the names that transformers gives to modules as it loads them.
struct SourceFormat {
  enum class Method { Fp8, Mxfp4, ModelOpt, CompressedTensors };

  struct Integers {
    int bits;
    bool symmetric;
  };

  /// The rounding of what some weights multiply. The first four members tell which.
  struct Inputs {
    bool has_float_weights;
    int weight_bits;
    bool packs_words;
    bool in_blocks;
    ScaleRule rule;
    /// The checkpoint has a scale or a divisor for each such input.
    bool is_static;
  };

  Method method;
  /// The file that says so.
  std::filesystem::path file;
  /// The groups and blocks that the config names.
  std::vector<ScaleBlock> blocks = {};
  std::vector<Integers> integers = {};
  std::vector<Inputs> inputs = {};
  /// Before version 0.18, compressed-tensors let no code cross from one word to the next.
  bool pads_words = false;
  /// Whether float weights may have scales that were measured and not yet applied.
  bool may_be_uncompressed = false;
};

/// Empty for a float checkpoint. Refuses, by name, any format that cannot be read.
std::optional<SourceFormat> read_source_format(const ModelConfig& config);
/// The same for a model of any family, but empty unless it is in compressed-tensors' format.
std::optional<SourceFormat> read_compressed_tensors_format(const std::filesystem::path& folder);

}  // namespace bitlathe
