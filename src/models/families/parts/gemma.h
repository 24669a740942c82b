// What Gemma 3 and Gemma 4 share: layers that see a window beside layers that see everything, each
// kind with its own rotation, and a norm both before and after each half of a layer.
#pragma once

#include <cstddef>
#include <vector>

#include "models/families/parts/rope.h"

namespace bitlathe::families {

/// llama.cpp's GELU is the one with tanh.
void require_tanh_gelu(const Settings& config, std::string_view key);
/// Refuses what llama.cpp runs for neither generation.
void check_gemma(const Settings& config);

/// Every `period`th layer sees everything, and the others slide.
std::vector<bool> periodic_sliding_layers(std::size_t layers, std::size_t period);
/// Which layers slide, by layer_types or else by `period`.
std::vector<bool> read_sliding_layers(const Settings& config, std::size_t layers,
                                      std::size_t period);

/// The rotation of the layers that see everything.
Rope read_full_rope(const Settings& config, std::size_t head_size);
/// The window of the others, and their rotation. It comes after describe_rope.
void describe_sliding_layers(const Conversion& c, const Settings& rope_config,
                             std::size_t head_size);

void add_gemma_norms(const Scope& layer, const Decoder& d);

}  // namespace bitlathe::families
