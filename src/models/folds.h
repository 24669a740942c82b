// The places in a language model where a channel's scale can move from one tensor to others, with
// no change in what the model computes.
#pragma once

#include <cstddef>
#include <vector>

#include "files/gguf/gguf.h"

namespace bitlathe {

/// Channels, and all the tensors that make or read them, by their indices in the model.
struct Fold {
  /// A norm's gain or a matrix, then any bias. The first axis of each runs over the channels.
  std::vector<std::size_t> makers;
  std::vector<std::size_t> readers;
  std::size_t channels;
  /// A reader's columns take each run of channels this many times, as attention heads share values.
  std::size_t run;
  std::size_t repeats;
  /// Among those of all folds.
  std::size_t first_channel;

  [[nodiscard]] std::size_t channel_of(std::size_t column) const {
    return column / (run * repeats) * run + column % run;
  }
};

struct Folds {
  /// A layer with a matrix that is not understood has none, and no quantized tensor is in one.
  explicit Folds(const GgufModel& model);

  std::vector<Fold> all;
  std::size_t channels = 0;
};

}  // namespace bitlathe
