// Codes whose scales are kept beside them. Kernels here work on unpacked codes: one to a byte, in
// its low bits, with signed integers in two's complement. packing.h has the stored form.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "bitlathe/scheme.h"

namespace bitlathe {

/// The parameters of consecutive values: each entry serves the next `run` of them.
struct Scaling {
  const float* scales;
  /// Null stands for zeros.
  const std::int32_t* zero_points;
  const float* offsets;
  std::size_t run;
};

/// The integer codes that may be chosen, and how.
struct CodeRule {
  int lowest = 0;
  int highest = 0;
  Rounding rounding = Rounding::TiesToEven;
};

/// The numbers that a format's scales can be.
enum class ScaleKind { Float, PowerOfTwo, Fp8 };

struct ScaledFormat {
  int bits;
  /// Saturates. Gives false, and useless codes, if any value is not finite.
  bool (*encode)(const ScaledFormat& format, std::span<const float> values, const Scaling& scaling,
                 const CodeRule& rule, std::uint8_t* codes);
  void (*decode)(const ScaledFormat& format, const std::uint8_t* codes, const Scaling& scaling,
                 std::span<float> values);

  /// The range of integer codes, and so of zero points. Other formats have 0 and 0.
  int lowest = 0;
  int highest = 0;
  /// For other formats, the largest magnitude at a scale of 1.
  float largest = 0;
  /// Between neighbouring values at a scale of 1.
  float widest_gap = 1;
  /// For small floats.
  int exponent_bits = 0;

  ScaleKind scale_kind = ScaleKind::Float;
  /// The usual group, or 0. It is the only one allowed unless the scales are any floats.
  std::size_t group_size = 0;

  [[nodiscard]] constexpr bool is_integer() const { return highest != 0; }
  /// Whether codes are numbers even without parameters.
  [[nodiscard]] constexpr bool stands_alone() const {
    return exponent_bits != 0 && scale_kind == ScaleKind::Float;
  }
};

}  // namespace bitlathe
