// Attention sinks: the few tokens, such as a text's first, that every later token attends to.
//
// One feed-forward layer gives such a token a huge state, from an input thousands of times the
// usual. From then on its keys and values are read by the whole text. So an error in either place
// reaches every prediction, where that of an ordinary token reaches little more than its own.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "calibrate/layer_runner.h"

namespace bitlathe {

/// For each of `tokens`, whether it is a sink when `run` reaches the runner's next stage.
std::vector<bool> find_sinks(const LayerRunner& runner, std::size_t run, std::size_t tokens);

/// How much an input counts.
struct InputWeight {
  /// In any Hessian: 1, or less for an outlier, which is shortened.
  float ordinary = 1;
  /// On top of that, for a sink.
  float extra = 0;
};

/// `sinks` is empty unless the inputs become attention's values.
std::vector<InputWeight> weigh_inputs(std::span<const float> inputs, std::size_t width,
                                      const std::vector<bool>& sinks);

}  // namespace bitlathe
