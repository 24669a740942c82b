#pragma once

#include <string_view>

#include "codecs/codec.h"
#include "files/gguf.h"
#include "models/imatrix.h"
#include "models/presets.h"
#include "pipeline/overrides.h"
#include "pipeline/plan.h"

namespace bitlathe {

/// Whether a model's weights can be written in this type.
bool is_gguf_weight_type(const Codec& codec);

/// What the user asks of a GGUF file, checked before any input is opened.
struct GgufRecipe {
  GgufRecipe(std::string_view scheme, std::span<const std::string> override_rules);

  const Preset* preset;
  Overrides overrides;
};

/// The plan points into `model`. `imatrix` may be null.
Plan plan_gguf(const GgufModel& model, const GgufRecipe& recipe, const Imatrix* imatrix);

}  // namespace bitlathe
