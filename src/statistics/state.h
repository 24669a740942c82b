// All that a CalibrationData holds, for saving it.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "bitlathe/calibration.h"

namespace bitlathe {

struct CalibrationState {
  CalibrationOptions options;
  std::uint64_t count;
  std::uint64_t skipped;
  std::uint64_t zeros;
  Range extremes;
  double mean;
  double squared_deviations;
  /// Cells are 2^exponent wide, and run from the minimum's to the maximum's.
  int exponent;
  std::vector<std::uint64_t> cells;
};

struct CalibrationAccess {
  static CalibrationState state_of(const CalibrationData& data);
  /// Empty if the state contradicts itself.
  static std::optional<CalibrationData> restore(const CalibrationState& state);
};

}  // namespace bitlathe
