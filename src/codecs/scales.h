// From ranges to the parameters of a scaled format. docs/arithmetic.md has the formulas.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "bitlathe/scheme.h"
#include "codecs/codec.h"
#include "codecs/scaled.h"

namespace bitlathe {

/// The scheme's format; an error if its dtype keeps no parameters beside its codes.
const ScaledFormat& scaled_format_of(const Scheme& scheme);

CodeRule code_rule_of(const Scheme& scheme);

/// The bits of one code, without a block's scales.
int code_bits(const Codec& codec);

/// What every code that the scheme may choose stands for, ascending, under the first parameters.
std::vector<float> levels_of(const Scheme& scheme, const QuantizationParams& params);

class ScaleChooser {
 public:
  /// NVFP4 alone needs the `largest` magnitude in the whole tensor.
  explicit ScaleChooser(const Scheme& scheme, float largest = 0);

  /// Parameters with room for `count` ranges.
  [[nodiscard]] QuantizationParams blank(std::size_t count) const;
  /// Fills the entries from `first` on. The ranges are finite.
  void choose(std::span<const Range> ranges, QuantizationParams& params, std::size_t first) const;

 private:
  Scheme scheme_;
  const ScaledFormat* format_;
  CodeRule rule_;
  float divisor_ = 1;
};

/// Of finite scales above zero, the first that the format cannot store.
std::optional<float> find_unstorable(const ScaledFormat& format, std::span<const float> scales);

}  // namespace bitlathe
