// The left side of an integer product: rows of byte codes, cut into the weights' segments. They are
// signed against nibbles and unsigned against int8, as the instructions want one side of each kind.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "compute/integer_panels.h"

namespace bitlathe {

/// value = (code - zero_point) * scale + offset
struct SegmentParams {
  float scale;
  float offset;
  std::int32_t zero_point;
  /// Of the codes and of the values. Only weights with zero points or offsets need them.
  std::int32_t code_sum;
  float value_sum;
};

class ActivationCodes {
 public:
  /// Room for `rows` rows of codes that take `bits` bits, 8 at most.
  ActivationCodes(const IntegerPanels& weights, std::size_t rows, int bits);

  /// Quantizes each segment by its own range. One that is not finite gets a scale of NaN.
  void quantize_row(std::size_t row, const float* values);
  /// Takes the unpacked codes of row `source_row` of an integer tensor.
  void copy_row(std::size_t row, const std::uint8_t* codes, const TensorMeta& meta,
                const ParamIndex& index, std::size_t source_row);

  /// 2 if each row is stored as two, its high nibbles and then its low ones; otherwise 1.
  [[nodiscard]] std::size_t parts() const { return parts_; }
  /// Between stored rows.
  [[nodiscard]] std::size_t stride() const { return stride_; }
  [[nodiscard]] std::uint8_t* codes(std::size_t row) const {
    return codes_ + row * parts_ * stride_;
  }
  [[nodiscard]] SegmentParams* params(std::size_t row) const {
    return params_.get() + row * weights_.segments;
  }

 private:
  void finish_row(std::size_t row);

  const IntegerPanels& weights_;
  int bits_;
  std::size_t parts_;
  std::size_t stride_;
  TensorData memory_;
  std::uint8_t* codes_;
  std::unique_ptr<SegmentParams[]> params_;
};

}  // namespace bitlathe
