#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <optional>
#include <vector>

#include "bitlathe/dtype.h"
#include "bitlathe/scheme.h"

namespace bitlathe {

/// Sizes or strides, outermost first.
using Shape = std::vector<std::size_t>;

/// Where a tensor's bytes are. Operations reach the CPU's alone.
enum class Device : std::uint8_t { Cpu, Cuda };

/// What a tensor is, apart from its bytes. Layout is row-major; strides and offsets count elements.
class TensorMeta {
 public:
  /// Neither of these validates.
  static TensorMeta scalar(DType dtype, Device device = Device::Cpu);
  static TensorMeta from_shape(Shape shape, DType dtype, Device device = Device::Cpu);

  /// These check the parameters, then validate().
  static TensorMeta from_shape_and_strides(Shape shape, Shape strides, std::size_t storage_offset,
                                           DType dtype, Device device = Device::Cpu);
  static TensorMeta quantized_from_shape(Shape shape, DType dtype, float scale,
                                         std::int32_t zero_point, Device device = Device::Cpu);
  static TensorMeta quantized_per_channel_from_shape(Shape shape, DType dtype,
                                                     std::vector<float> scales,
                                                     std::vector<std::int32_t> zero_points,
                                                     int axis, Device device = Device::Cpu);
  static TensorMeta quantized_from_shape_and_strides(Shape shape, Shape strides,
                                                     std::size_t storage_offset, DType dtype,
                                                     float scale, std::int32_t zero_point,
                                                     Device device = Device::Cpu);
  static TensorMeta quantized_per_channel_from_shape_and_strides(
      Shape shape, Shape strides, std::size_t storage_offset, DType dtype,
      std::vector<float> scales, std::vector<std::int32_t> zero_points, int axis,
      Device device = Device::Cpu);

  /// Each replaces one field, unchecked. A dtype that takes no parameters also clears them.
  [[nodiscard]] TensorMeta with_storage_offset(std::size_t storage_offset) const;
  [[nodiscard]] TensorMeta with_quantization(std::optional<QuantizationParams> quantization) const;
  [[nodiscard]] TensorMeta with_dtype(DType dtype) const;

  [[nodiscard]] const Shape& shape() const noexcept { return shape_; }
  [[nodiscard]] const Shape& strides() const noexcept { return strides_; }
  [[nodiscard]] std::size_t storage_offset() const noexcept { return storage_offset_; }
  [[nodiscard]] DType dtype() const noexcept { return dtype_; }
  [[nodiscard]] Device device() const noexcept { return device_; }
  [[nodiscard]] const std::optional<QuantizationParams>& quantization() const noexcept {
    return quantization_;
  }

  /// Throws for the first fault, in the order that docs/library.md lists.
  void validate() const;

  /// The product of the sizes, saturating; 1 at rank 0.
  [[nodiscard]] std::size_t numel() const noexcept;
  /// The size of the last dimension; 1 at rank 0.
  [[nodiscard]] std::size_t row_length() const noexcept {
    return shape_.empty() ? 1 : shape_.back();
  }
  /// The bytes of a contiguous copy, in which each row starts a new byte or block. Saturating.
  [[nodiscard]] std::size_t byte_size() const;
  /// Ignores the offset and dimensions of size 1. An empty tensor is contiguous.
  [[nodiscard]] bool is_contiguous() const noexcept;
  /// Whether the elements are codes with parameters, or blocks that hold their own.
  [[nodiscard]] bool is_quantized() const;
  [[nodiscard]] std::size_t storage_index_for(const Shape& index) const;
  /// A hash of every field that is the same on every run, platform and release.
  [[nodiscard]] std::uint64_t fingerprint64() const;

  bool operator==(const TensorMeta&) const = default;

 private:
  static TensorMeta validated(Shape shape, Shape strides, std::size_t storage_offset, DType dtype,
                              Device device, std::optional<QuantizationParams> quantization);

  Shape shape_;
  Shape strides_;
  std::size_t storage_offset_ = 0;
  DType dtype_ = DType::F32;
  Device device_ = Device::Cpu;
  std::optional<QuantizationParams> quantization_;
};

std::ostream& operator<<(std::ostream& out, Device device);
std::ostream& operator<<(std::ostream& out, const TensorMeta& meta);

}  // namespace bitlathe
