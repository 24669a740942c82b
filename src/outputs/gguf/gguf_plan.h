#pragma once

#include <string_view>

#include "codecs/codec.h"
#include "models/imatrix.h"
#include "models/open_model.h"
#include "models/presets.h"
#include "outputs/gguf/lossless_types.h"
#include "outputs/recipe.h"

namespace bitlathe {

/// Whether a model's weights can be written in this type.
bool is_gguf_weight_type(const Codec& codec);

// These two throw InvalidArgument, with the names that GGUF has.

/// Empty stands for the default.
const Preset& gguf_preset(std::string_view scheme);
void check_gguf_overrides(const Overrides& overrides);

/// What all the plans of a run are made from, and point into.
struct GgufJob {
  const Recipe& recipe;
  GgufModel model;
  /// May be null.
  std::shared_ptr<const Imatrix> imatrix;
  /// For each tensor.
  std::vector<LosslessTypes> lossless = {};
  /// Metadata that is set once the types have been chosen.
  std::vector<GgufEntry> last_entries = {};
};

Plan plan_gguf(const GgufJob& job, const Preset& preset);

/// Every tensor as it is.
Plan plan_gguf_copy(const GgufModel& model);

/// Works out the header, offsets and sizes for the plan's types.
void lay_out_gguf_plan(const GgufMetadata& metadata, Plan& plan);
/// The same, labelling the file as `preset`, and in the parts that the recipe asks for.
void lay_out_gguf_plan(const GgufJob& job, const Preset& preset, Plan& plan);

}  // namespace bitlathe
