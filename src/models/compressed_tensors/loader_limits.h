// What transformers cannot load in this format, by config.json's model_type.
#pragma once

#include <string_view>

namespace bitlathe {

struct LoaderLimits {
  /// Those of either type: the whole model's, and its text model's.
  LoaderLimits(std::string_view model_type, std::string_view text_model_type);

  /// Why nothing can be quantized. Empty if something can.
  std::string_view obstacle;
  /// It reads a layer's `weight` while loading, which a packed layer does not have.
  bool needs_weights;
  /// Its layers get other names as they load, so they can be told only by their class.
  bool renames_layers;
};

}  // namespace bitlathe
