// How to quantize (Scheme), and the numbers that give codes their meaning (QuantizationParams).
// docs/arithmetic.md derives the formulas.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>
#include <vector>

#include "bitlathe/dtype.h"

namespace bitlathe {

struct Range {
  float min = 0;
  float max = 0;

  bool operator==(const Range&) const = default;
};

/// Which values share a scale. A negative axis counts from the last.
struct Granularity {
  enum class Kind : std::uint8_t { Tensor, Channel, Group };

  Kind kind = Kind::Tensor;
  int axis = 0;
  std::size_t group_size = 0;

  static Granularity per_tensor() { return {}; }
  /// One scale for each index along `axis`.
  static Granularity per_channel(int axis = 0) { return {Kind::Channel, axis, 0}; }
  /// One scale for each `size` neighbours along `axis`; the last group may be shorter. The scales
  /// are row-major, in the tensor's shape with that axis divided by `size` and rounded up.
  static Granularity per_group(std::size_t size, int axis = -1) {
    return {Kind::Group, axis, size};
  }
  /// Groups as long as the last axis.
  static Granularity per_row() { return per_group(SIZE_MAX); }

  /// "tensor", "channel", "channel:AXIS", "row", "group:N" or "group:N:AXIS".
  static Granularity parse(std::string_view text);
  [[nodiscard]] std::string name() const;

  bool operator==(const Granularity&) const = default;
};

/// How a range is laid over integer codes.
enum class Mapping : std::uint8_t {
  Symmetric,  ///< Zero in the middle, as many codes on each side: -127..127 for int8.
  Affine,     ///< Every code is used, and one of them, the zero point, is exactly zero.
  Offset,     ///< Every code is used, from exactly the minimum upward.
};

/// Where a value halfway between two integer codes goes.
enum class Rounding : std::uint8_t { TiesToEven, TiesAwayFromZero, TiesUpward };

/// For example `Scheme{.dtype = DType::QInt4, .granularity = Granularity::per_group(32)}`.
struct Scheme {
  DType dtype = DType::QInt8;
  /// Affine for unsigned integers, otherwise Symmetric. Only integers have a choice.
  Mapping mapping = usual_mapping(dtype);
  /// Groups of 64 for NF4, always 32 for MXFP4 and 16 for NVFP4, otherwise per tensor.
  Granularity granularity = usual_granularity(dtype);
  /// Only integers have a choice.
  Rounding rounding = Rounding::TiesToEven;
  /// Keeps integer codes within fewer bits than they are stored in. 0 uses all.
  int bits = 0;

  static Mapping usual_mapping(DType dtype);
  static Granularity usual_granularity(DType dtype);

  /// A type's name, then any options after commas: "int8", "uint4,symmetric,group:32",
  /// "int8,channel:1,ties_away,bits:7". Ignores case.
  static Scheme parse(std::string_view text);
  /// What parse() reads back, with the options that are not the usual ones.
  [[nodiscard]] std::string name() const;
  /// Throws InvalidArgument unless bitlathe can quantize this way.
  void validate() const;

  bool operator==(const Scheme&) const = default;
};

/// value = (code - zero_point) * (scale / scale_divisor) + offset
struct QuantizationParams {
  /// Finite and above zero.
  std::vector<float> scales;
  /// One for each scale, or empty for zeros. Integer codes alone have them.
  std::vector<std::int32_t> zero_points = {};
  Granularity granularity = {};
  /// Like zero_points.
  std::vector<float> offsets = {};
  /// NVFP4's scale for the whole tensor.
  float scale_divisor = 1;

  static QuantizationParams per_tensor(float scale, std::int32_t zero_point = 0);
  static QuantizationParams per_channel(std::vector<float> scales,
                                        std::vector<std::int32_t> zero_points, int axis);

  /// Checks what does not depend on a tensor, as the two makers above do.
  void validate() const;

  bool operator==(const QuantizationParams&) const = default;
};

std::ostream& operator<<(std::ostream& out, const Range& range);
std::ostream& operator<<(std::ostream& out, const Granularity& granularity);
std::ostream& operator<<(std::ostream& out, Mapping mapping);
std::ostream& operator<<(std::ostream& out, Rounding rounding);
std::ostream& operator<<(std::ostream& out, const Scheme& scheme);
std::ostream& operator<<(std::ostream& out, const QuantizationParams& params);

}  // namespace bitlathe
