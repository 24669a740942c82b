#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "bitlathe/dtype.h"

namespace bitlathe {

/// Sizes or strides, outermost first.
using Shape = std::vector<std::size_t>;

/// What a tensor is, apart from its bytes. Layout is row-major; strides count elements.
class TensorMeta {
 public:
  /// A contiguous tensor. Does not validate.
  static TensorMeta from_shape(Shape shape, DType dtype);

  [[nodiscard]] const Shape& shape() const noexcept { return shape_; }
  [[nodiscard]] DType dtype() const noexcept { return dtype_; }

  /// The product of the sizes, saturating; 1 at rank 0.
  [[nodiscard]] std::size_t numel() const noexcept;
  /// The size of the last dimension; 1 at rank 0.
  [[nodiscard]] std::size_t row_length() const noexcept {
    return shape_.empty() ? 1 : shape_.back();
  }
  /// The bytes of a contiguous copy, in which each row starts a new byte or block. Saturating.
  [[nodiscard]] std::size_t byte_size() const;

  bool operator==(const TensorMeta&) const = default;

 private:
  Shape shape_;
  DType dtype_ = DType::F32;
};

}  // namespace bitlathe
