#include "bitlathe/tensor_meta.h"

#include <fmt/ranges.h>

#include <bit>
#include <ostream>
#include <string_view>
#include <utility>

#include "codecs/codec.h"
#include "codecs/scaled.h"
#include "core/fail.h"
#include "core/sizes.h"
#include "tensor/scale_layout.h"

namespace bitlathe {
namespace {

Shape contiguous_strides(const Shape& shape) {
  Shape strides(shape.size());
  std::size_t stride = 1;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    strides[dim] = stride;
    stride = saturating_multiply(stride, shape[dim]);
  }
  return strides;
}

std::size_t checked_storage_index(const TensorMeta& meta, const Shape& index) {
  std::optional<std::size_t> position = meta.storage_offset();
  for (std::size_t dim = 0; dim < index.size(); ++dim) {
    const auto step = checked_multiply(index[dim], meta.strides()[dim]);
    if (!step) {
      fail(ErrorCode::StrideOverflow, "stride {} times index {} of dimension {} overflows 64 bits",
           meta.strides()[dim], index[dim], dim);
    }
    if (position) position = checked_add(*position, *step);
  }
  if (!position) {
    fail(ErrorCode::StorageOffsetOverflow,
         "offset {} with strides {} overflows 64 bits at index {}", meta.storage_offset(),
         meta.strides(), index);
  }
  return *position;
}

std::string_view device_name(Device device) { return device == Device::Cpu ? "cpu" : "cuda"; }

/// FNV-1a over little-endian 64-bit words. Enums go in by name, since their numbers may change.
class Fingerprint {
 public:
  template <std::integral T>
  void add(T number) {
    const auto word = static_cast<std::uint64_t>(+number);
    for (int shift = 0; shift < 64; shift += 8) {
      hash_ = (hash_ ^ (word >> shift & 0xFF)) * 0x100000001B3;
    }
  }
  /// -0 equals 0, so it must hash alike.
  void add(float number) { add(std::bit_cast<std::uint32_t>(number + 0.0F)); }
  template <class List>
  void add_list(const List& list) {
    add(list.size());
    for (const auto item : list) add(item);
  }
  [[nodiscard]] std::uint64_t hash() const { return hash_; }

 private:
  std::uint64_t hash_ = 0xCBF29CE484222325;
};

}  // namespace

TensorMeta TensorMeta::scalar(DType dtype, Device device) { return from_shape({}, dtype, device); }

TensorMeta TensorMeta::from_shape(Shape shape, DType dtype, Device device) {
  TensorMeta meta;
  meta.strides_ = contiguous_strides(shape);
  meta.shape_ = std::move(shape);
  meta.dtype_ = dtype;
  meta.device_ = device;
  return meta;
}

TensorMeta TensorMeta::validated(Shape shape, Shape strides, std::size_t storage_offset,
                                 DType dtype, Device device,
                                 std::optional<QuantizationParams> quantization) {
  TensorMeta meta = from_shape(std::move(shape), dtype, device);
  meta.strides_ = std::move(strides);
  meta.storage_offset_ = storage_offset;
  meta.quantization_ = std::move(quantization);
  meta.validate();
  return meta;
}

TensorMeta TensorMeta::from_shape_and_strides(Shape shape, Shape strides,
                                              std::size_t storage_offset, DType dtype,
                                              Device device) {
  return validated(std::move(shape), std::move(strides), storage_offset, dtype, device, {});
}

TensorMeta TensorMeta::quantized_from_shape(Shape shape, DType dtype, float scale,
                                            std::int32_t zero_point, Device device) {
  Shape strides = contiguous_strides(shape);
  return quantized_from_shape_and_strides(std::move(shape), std::move(strides), 0, dtype, scale,
                                          zero_point, device);
}

TensorMeta TensorMeta::quantized_per_channel_from_shape(Shape shape, DType dtype,
                                                        std::vector<float> scales,
                                                        std::vector<std::int32_t> zero_points,
                                                        int axis, Device device) {
  Shape strides = contiguous_strides(shape);
  return quantized_per_channel_from_shape_and_strides(std::move(shape), std::move(strides), 0,
                                                      dtype, std::move(scales),
                                                      std::move(zero_points), axis, device);
}

TensorMeta TensorMeta::quantized_from_shape_and_strides(Shape shape, Shape strides,
                                                        std::size_t storage_offset, DType dtype,
                                                        float scale, std::int32_t zero_point,
                                                        Device device) {
  return validated(std::move(shape), std::move(strides), storage_offset, dtype, device,
                   QuantizationParams::per_tensor(scale, zero_point));
}

TensorMeta TensorMeta::quantized_per_channel_from_shape_and_strides(
    Shape shape, Shape strides, std::size_t storage_offset, DType dtype, std::vector<float> scales,
    std::vector<std::int32_t> zero_points, int axis, Device device) {
  return validated(
      std::move(shape), std::move(strides), storage_offset, dtype, device,
      QuantizationParams::per_channel(std::move(scales), std::move(zero_points), axis));
}

TensorMeta TensorMeta::with_storage_offset(std::size_t storage_offset) const {
  TensorMeta meta = *this;
  meta.storage_offset_ = storage_offset;
  return meta;
}

TensorMeta TensorMeta::with_quantization(std::optional<QuantizationParams> quantization) const {
  TensorMeta meta = from_shape(shape_, dtype_, device_);
  meta.strides_ = strides_;
  meta.storage_offset_ = storage_offset_;
  meta.quantization_ = std::move(quantization);
  return meta;
}

TensorMeta TensorMeta::with_dtype(DType dtype) const {
  TensorMeta meta = codec_of(dtype).scaled != nullptr ? *this : with_quantization(std::nullopt);
  meta.dtype_ = dtype;
  return meta;
}

void TensorMeta::validate() const {
  const Codec& codec = codec_of(dtype_);
  if (quantization_) {
    check_params_fit(shape_, dtype_, *quantization_);
  } else if (codec.scaled != nullptr && !codec.scaled->stands_alone()) {
    fail(ErrorCode::MissingQuantizationParams, "{} needs quantization parameters", codec.name);
  }
  if (shape_.size() != strides_.size()) {
    fail(ErrorCode::RankStrideMismatch, "shape {} has strides {}; give one for each dimension",
         shape_, strides_);
  }
  Shape last = shape_;
  for (std::size_t& size : last) size -= size != 0 ? 1 : 0;
  checked_storage_index(*this, last);
  std::optional<std::size_t> count = numel() == 0 ? 0 : 1;
  for (const std::size_t size : shape_) count = count ? checked_multiply(*count, size) : count;
  if (!count) {
    fail(ErrorCode::ElementCountOverflow, "shape {} has more than 2^64 - 1 elements", shape_);
  }
  if (quantization_) check_stored_params(dtype_, *quantization_);
}

std::size_t TensorMeta::numel() const noexcept { return saturating_product(shape_); }

std::size_t TensorMeta::byte_size() const {
  const Codec& codec = codec_of(dtype_);
  std::size_t bytes =
      saturating_multiply(divide_up(row_length(), codec.block_values), codec.block_bytes);
  for (std::size_t i = 0; i + 1 < shape_.size(); ++i) bytes = saturating_multiply(bytes, shape_[i]);
  return bytes;
}

bool TensorMeta::is_contiguous() const noexcept {
  if (numel() == 0) return true;
  std::size_t expected = 1;
  for (std::size_t dim = shape_.size(); dim-- > 0;) {
    if (shape_[dim] != 1 && strides_[dim] != expected) return false;
    expected = saturating_multiply(expected, shape_[dim]);
  }
  return true;
}

bool TensorMeta::is_quantized() const {
  return quantization_.has_value() || codec_of(dtype_).kind == CodecKind::Block;
}

std::size_t TensorMeta::storage_index_for(const Shape& index) const {
  if (index.size() != shape_.size()) {
    fail(ErrorCode::IndexRankMismatch, "index {} does not have the rank of shape {}", index,
         shape_);
  }
  for (std::size_t dim = 0; dim < index.size(); ++dim) {
    if (index[dim] >= shape_[dim]) {
      fail(ErrorCode::IndexOutOfBounds, "index {} is out of bounds for dimension {} of size {}",
           index[dim], dim, shape_[dim]);
    }
  }
  return checked_storage_index(*this, index);
}

std::uint64_t TensorMeta::fingerprint64() const {
  Fingerprint print;
  print.add_list(shape_);
  print.add_list(strides_);
  print.add(storage_offset_);
  print.add_list(dtype_name(dtype_));
  print.add_list(device_name(device_));
  if (quantization_) {
    print.add_list(quantization_->granularity.name());
    print.add_list(quantization_->scales);
    print.add_list(quantization_->zero_points);
    print.add_list(quantization_->offsets);
    print.add(quantization_->scale_divisor);
  }
  return print.hash();
}

std::ostream& operator<<(std::ostream& out, Device device) { return out << device_name(device); }

std::ostream& operator<<(std::ostream& out, const TensorMeta& meta) {
  out << fmt::format(
      "TensorMeta {{ shape: {}, strides: {}, storage_offset: {}, dtype: {}, device: {}",
      meta.shape(), meta.strides(), meta.storage_offset(), dtype_name(meta.dtype()),
      device_name(meta.device()));
  if (meta.quantization()) out << ", quantization: " << *meta.quantization();
  return out << " }";
}

}  // namespace bitlathe
