// The text models that more than one of Qwen's families share.
#pragma once

#include <cstddef>
#include <functional>

#include "models/families/parts/rope.h"

namespace bitlathe::families {

/// Adds all the layers of Qwen3's mixture of experts, with their keys.
void add_qwen3_expert_layers(const Conversion& c, const Decoder& d);

/// The keys of Qwen3-VL's text model, but for those of experts.
void describe_qwen3_vl(const Conversion& c, const Decoder& d);

/// All of Qwen3.5, whose layers have linear or gated attention. `add_mlp` is given each "mlp.".
void convert_qwen3_5(const Conversion& c, Decoder d,
                     const std::function<void(const Scope&)>& add_mlp);

}  // namespace bitlathe::families
