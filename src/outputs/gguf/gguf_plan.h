#pragma once

#include <string_view>

#include "codecs/codec.h"
#include "engine/overrides.h"
#include "engine/plan.h"
#include "files/gguf/gguf.h"
#include "models/imatrix.h"
#include "models/presets.h"

namespace bitlathe {

/// Whether a model's weights can be written in this type.
bool is_gguf_weight_type(const Codec& codec);

/// What the user asks of a GGUF file, checked before any input is opened.
struct GgufRecipe {
  GgufRecipe(std::string_view scheme, Overrides rules);

  const Preset* preset;
  Overrides overrides;
  /// Presets then choose as they do with an imatrix.
  bool calibrated = false;
};

/// The plan points into `model`. `imatrix` may be null.
Plan plan_gguf(const GgufModel& model, const GgufRecipe& recipe, const Imatrix* imatrix);

/// Every tensor as it is.
Plan plan_gguf_copy(const GgufModel& model);

/// Works out the header, offsets and sizes for the plan's types.
void lay_out_gguf_plan(const GgufMetadata& metadata, Plan& plan);
/// The same, labelling the file as `preset`.
void lay_out_gguf_plan(const GgufModel& model, const Preset& preset, const Imatrix* imatrix,
                       Plan& plan);

}  // namespace bitlathe
