#include "bitlathe/tensor_meta.h"

#include <cstdint>
#include <utility>

#include "codecs/codec.h"
#include "core/sizes.h"

namespace bitlathe {
namespace {

std::size_t saturating_multiply(std::size_t a, std::size_t b) {
  return checked_multiply(a, b).value_or(SIZE_MAX);
}

}  // namespace

TensorMeta TensorMeta::from_shape(Shape shape, DType dtype) {
  TensorMeta meta;
  meta.shape_ = std::move(shape);
  meta.dtype_ = dtype;
  return meta;
}

std::size_t TensorMeta::numel() const noexcept {
  std::size_t count = 1;
  for (const std::size_t size : shape_) count = saturating_multiply(count, size);
  return count;
}

std::size_t TensorMeta::byte_size() const {
  const Codec& codec = codec_of(dtype_);
  std::size_t bytes =
      saturating_multiply(divide_up(row_length(), codec.block_values), codec.block_bytes);
  for (std::size_t i = 0; i + 1 < shape_.size(); ++i) bytes = saturating_multiply(bytes, shape_[i]);
  return bytes;
}

}  // namespace bitlathe
