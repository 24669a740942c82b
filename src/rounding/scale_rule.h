// How the separate scales of a matrix follow from its ranges, where a file's format has a say.
#pragma once

#include <cstddef>
#include <span>

#include "codecs/scaled.h"

namespace bitlathe {

struct ScaleRule {
  Scheme scheme;
  /// Scales that may be any floats are rounded to this type before codes are chosen.
  DType scale_type = DType::F32;
  /// Symmetric integers then reach -8 as well as 7.
  bool uses_lowest_code = false;
  /// So many rows share the scales of their groups. Each row still lists them.
  std::size_t rows_per_scale = 1;
  /// The magnitude that a scale or divisor for the whole tensor must cover, if that is known.
  float largest = 0;

  [[nodiscard]] CodeRule code_rule() const;
  /// The ranges are finite, and may be changed. Rows that share scales have `per_row` each.
  [[nodiscard]] QuantizationParams choose(std::span<Range> ranges, std::size_t per_row) const;
};

/// Replaces whole rows with the nearest values that the rule allows, unless one is not finite.
void round_in_place(const ScaleRule& rule, std::span<float> rows, std::size_t columns);

}  // namespace bitlathe
