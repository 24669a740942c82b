// Linear attention by the gated delta rule, with the names of Qwen3.5.
#pragma once

#include <cstddef>

#include "models/families/parts/decoder.h"

namespace bitlathe::families {

struct DeltaNet {
  std::size_t width;
  /// There are as many query heads.
  std::size_t key_heads;
  std::size_t value_heads;
  std::size_t head_size;
  /// The length of the convolution, in tokens.
  std::size_t kernel;
};

DeltaNet read_delta_net(const Settings& config, const Decoder& d);
void describe_delta_net(const Conversion& c, const Decoder& d, const DeltaNet& net);
/// `mixer` is a layer's "linear_attn.".
void add_delta_net(const Scope& mixer, const DeltaNet& net);

}  // namespace bitlathe::families
