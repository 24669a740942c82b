// Sharing the calibration of a language model among machines. docs/calibration.md describes it.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

namespace bitlathe {

/// Any way of running jobs on machines that all see the model and the output's folder.
struct Cluster {
  /// How many parts it can do at once. With 0, the work stays here.
  std::size_t workers = 0;
  /// Has quantize_part called for each of the parts, in any order, and returns when all have ended.
  /// A part may be done twice, or lost: quantize_file does whatever is missing itself.
  std::function<void(const std::vector<std::string>& parts)> run = {};
};

}  // namespace bitlathe
