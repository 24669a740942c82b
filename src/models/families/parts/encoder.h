// An encoder with BERT's layers and names.
#pragma once

#include <cstddef>
#include <string_view>

#include "models/conversion.h"

namespace bitlathe::families {

struct EncoderLayout {
  /// The row of the position table that a text's first token gets.
  std::size_t first_position = 0;
  /// A classifier's two layers, which have a tanh between them.
  std::string_view hidden_layer;
  std::string_view output_layer;
};

void convert_encoder(const Conversion& c, const EncoderLayout& layout);

}  // namespace bitlathe::families
