// Smoothing (see rounding/rounding_noise.h) in a graph, where an activation has one scale.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "models/onnx/placement.h"

namespace bitlathe::onnx {

/// The extremes, which include zero, and the mean square of each channel of a value.
struct ChannelStatistics {
  /// Otherwise they are along axis 1.
  bool channels_last = false;
  std::vector<Range> ranges = {};
  std::vector<double> squares = {};
  std::size_t count = 0;

  /// Skips NaN and infinity.
  void add(const TensorData& tensor);
};

class Smoothing {
 public:
  /// Finds the values that can be rescaled.
  Smoothing(const Model& model, const Placement& placement);

  /// To be filled before apply().
  std::map<std::string, ChannelStatistics>& statistics() { return statistics_; }

  /// Rescales the same model where that lowers the expected error. Its placement is then stale.
  void apply(Model& model, const Context& context) const;

 private:
  /// Values that must share their factors, as the inputs and the output of an Add must.
  struct Group {
    Names values = {};
    /// The convolutions whose rows take the factors. Without any, a Mul is added.
    std::vector<Layer> writers = {};
    std::vector<Layer> readers = {};
  };

  [[nodiscard]] std::vector<float> choose_factors(const Model& model, const Group& group) const;

  std::vector<Group> groups_;
  std::map<std::string, ChannelStatistics> statistics_;
};

}  // namespace bitlathe::onnx
