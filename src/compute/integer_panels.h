// Integer weights as the kernels read them. The layout is the same on every SIMD target.
//
// A panel is 16 outputs, stored as steps of 64 bytes. A step has four bytes for each output: four
// consecutive inputs as int8, or eight as unsigned nibbles, the first four in the low halves.
// The inputs are cut into segments, within which an output has one set of parameters and a sum
// cannot overflow 32 bits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "bitlathe/products.h"
#include "core/sizes.h"

namespace bitlathe {

inline constexpr std::size_t kPanelOutputs = 16;
inline constexpr std::size_t kStepBytes = 64;
/// Kernels take two panels at a time; outputs are padded to that.
inline constexpr std::size_t kStripOutputs = 32;
/// 255 * 255 * 32768 < 2^31.
inline constexpr std::size_t kLongestSegment = 32768;

/// Where the parameters of integer codes are, seen as rows along the axis that a product sums over.
struct ParamIndex {
  /// Empty unless the codes are integers, and neighbours along that axis share their parameters.
  static std::optional<ParamIndex> of(const TensorMeta& meta, std::size_t summed_axis);

  [[nodiscard]] std::size_t at(std::size_t row, std::size_t input) const {
    return row / rows_sharing % row_period * row_stride + input / group * group_stride;
  }

  std::size_t rows_sharing = 1;
  std::size_t row_period = SIZE_MAX;
  std::size_t row_stride = 0;
  /// SIZE_MAX if a whole row shares them.
  std::size_t group = SIZE_MAX;
  std::size_t group_stride = 0;
};

/// The parameters of one group, with as much of the offset moved into the zero point as the codes'
/// range allows. The products of large offsets would cancel in floats, and lose digits.
struct CentredParams {
  CentredParams(const TensorMeta& meta, std::size_t index);

  float scale;
  std::int32_t zero_point;
  float offset = 0;
};

struct IntegerPanels {
  /// Empty if the matrix does not suit the integer kernels.
  static std::optional<IntegerPanels> pack(const TensorData& matrix, WeightLayout layout,
                                           const Context& context);
  /// One code for each element, in the matrix's layout: I8 if signed, otherwise U8.
  [[nodiscard]] TensorData unpack(const TensorMeta& meta, WeightLayout layout) const;
  /// One output's values, for all the inputs.
  void decode_output(std::size_t output, float* values) const;
  [[nodiscard]] std::size_t byte_size() const;

  [[nodiscard]] std::size_t step_inputs() const { return nibbles ? 8 : 4; }
  [[nodiscard]] std::size_t panel_bytes() const { return steps * kStepBytes; }
  [[nodiscard]] const std::uint8_t* panel(std::size_t index) const {
    return reinterpret_cast<const std::uint8_t*>(codes.as_bytes().data()) + index * panel_bytes();
  }
  [[nodiscard]] int stored_code(std::size_t output, std::size_t input) const {
    const std::uint8_t* in = panel(output / kPanelOutputs) + output % kPanelOutputs * 4 + input % 4;
    return nibbles ? (in[input / 8 * kStepBytes] >> (input & 4)) & 15
                   : static_cast<std::int8_t>(in[input / 4 * kStepBytes]);
  }
  /// Into the arrays below, which hold a strip's outputs for each of its segments in turn.
  [[nodiscard]] std::size_t param_at(std::size_t output, std::size_t segment) const {
    return (output / kStripOutputs * segments + segment) * kStripOutputs + output % kStripOutputs;
  }

  std::size_t inputs = 0;
  std::size_t outputs = 0;
  bool nibbles = false;
  std::size_t steps = 0;
  std::size_t segment_inputs = 0;
  std::size_t segments = 0;
  TensorData codes = {};

  /// value = (stored code - zero point) * scale + offset. Empty zero points are all `shift`, which
  /// is what was added to the codes to store them. Empty offsets are 0.
  std::int32_t shift = 0;
  std::vector<float> scales = {};
  std::vector<std::int32_t> zero_points = {};
  std::vector<float> offsets = {};
  /// Of (stored code - zero point).
  std::vector<std::int32_t> sums = {};

  /// A panel of int8's steps, cut into runs whose pairwise products with any activations of 7 bits,
  /// or of 4, add up within 16 bits. No run crosses a segment.
  struct Runs {
    std::vector<std::uint8_t> seven_bits;
    std::vector<std::uint8_t> four_bits;
  };
  std::vector<Runs> runs = {};
};

}  // namespace bitlathe
