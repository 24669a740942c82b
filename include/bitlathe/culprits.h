// Finding the few layers of a model that must stay in float, or at more bits, to meet a target.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "bitlathe/context.h"

namespace bitlathe {

/// Layers are numbered from 0, in about the order in which they run.
struct CulpritTrials {
  using Layers = std::vector<std::size_t>;

  std::size_t layers;
  /// The model's error when only these are quantized. It ranks them, so a rough figure will do.
  std::function<double(const Layers& quantized)> error_of;
  /// Whether the target is met when all but these are quantized. With none it must not be.
  std::function<bool(const Layers& spared)> is_met;
};

struct Culprit {
  std::size_t layer;
  /// When it alone is quantized. It may be its share of what a few neighbours do together.
  double error;
};

/// The layers to spare, the most harmful first: all of them, if no fewer meet the target. However
/// many there are, `error_of` is called about 100 times at most, and `is_met` a few dozen.
std::vector<Culprit> find_culprits(const CulpritTrials& trials,
                                   const Context& context = Context::shared());

/// What the error on so many samples should be within, for that on others to be within `limit`.
double error_to_aim_at(double limit, std::size_t samples);

}  // namespace bitlathe
