// Rotary positions. Older configs have rope_scaling, with rope_theta beside it. Newer ones have
// rope_parameters, which may hold one object for each type of layer.
#pragma once

#include <cstddef>
#include <string_view>

#include "models/families/parts/decoder.h"

namespace bitlathe::families {

struct Rope {
  /// The object that holds `factor` and the like. May be null.
  Json parameters;
  /// "default", "linear", "yarn"...
  std::string_view kind;
  float base;
  /// partial_rotary_factor, which may be null.
  Json share;
  std::size_t head_size;
  /// How many of a head's values are rotated.
  std::size_t dimensions;
};

/// For models whose layers rotate in more than one way.
struct RopeLayers {
  /// Such as "sliding_attention".
  std::string_view type = {};
  /// Where older configs have the base of these layers. A family's defaults may hold it.
  std::string_view base_key = "rope_theta";
  /// Whether a single rope_scaling applies to them.
  bool scaled = true;
};

Rope read_rope(const Settings& config, std::size_t head_size, const RopeLayers& layers = {});

/// 1 + slope * ln(factor) / 10. The usual slope is 1.
double yarn_gain(const Settings& config, const Rope& rope, double slope);
/// What yarn multiplies the rotated values by.
double yarn_magnitude(const Settings& config, const Rope& rope);

/// What llama.cpp does for this architecture, beyond whole heads with no, linear or yarn scaling.
struct RopeSupport {
  bool partial = false;
  /// It reads rope_freqs, which carries the llama3 and proportional kinds.
  bool frequency_factors = false;
  /// It reads rope_factors_long and rope_factors_short.
  bool longrope = false;
  /// It reads yarn's beta_fast and beta_slow.
  bool yarn_betas = false;
  /// llama.cpp always rounds the ends of yarn's ramp. This accepts `truncate: false` all the same.
  bool untruncated_yarn = false;
};

/// Sets rope.dimension_count, rope.freq_base and the scaling, and adds any tensor of factors.
/// Refuses what the architecture cannot run.
void describe_rope(const Conversion& c, const Rope& rope, const RopeSupport& support = {});
/// For a model with one rotation.
void describe_rope(const Conversion& c, const Decoder& d, const RopeSupport& support = {});

}  // namespace bitlathe::families
