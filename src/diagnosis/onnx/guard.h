#pragma once

#include <functional>
#include <set>
#include <span>
#include <string>
#include <vector>

namespace bitlathe::onnx {

/// A model's error when these nodes stay in float and the others are quantized.
using ErrorWithout = std::function<double(const std::set<std::string>& in_float)>;

struct Culprit {
  std::string node;
  /// When it alone is quantized.
  double error;
};

/// Nodes to keep in float so that the error is within `limit`, the most harmful first, without
/// those that later ones made needless. With all of them quantized, the error must be over it.
std::vector<Culprit> find_culprits(std::span<const std::string> nodes, double limit,
                                   const ErrorWithout& error_without);

}  // namespace bitlathe::onnx
