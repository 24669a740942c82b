#include "bitlathe/tensor_data.h"

#include <fmt/ranges.h>

#include <cstring>
#include <ostream>
#include <sstream>

#include "core/fail.h"
#include "core/memory.h"
#include "tensor/elements.h"
#include "tensor/tiles.h"

namespace bitlathe {
namespace {

std::shared_ptr<std::byte> allocate(std::size_t size) {
  std::shared_ptr<std::byte> memory = allocate_aligned(size);
  if (!memory)
    fail(ErrorCode::LimitExceeded, "there is not enough memory for a tensor of {} bytes", size);
  return memory;
}

void check_reachable(const TensorMeta& meta) {
  if (meta.device() != Device::Cpu) {
    fail(ErrorCode::Unsupported, "the tensor is in CUDA memory; copy it to the CPU first");
  }
}

/// From the start of storage to the end of the last element, saturating.
std::size_t bytes_reached(const TensorMeta& meta) {
  const Codec& codec = codec_of(meta.dtype());
  if (codec.block_values != 1) {
    if (!meta.is_contiguous() || meta.storage_offset() != 0) {
      fail(ErrorCode::Unsupported,
           "{} packs several values together, so it cannot have strides or an offset", codec.name);
    }
    check_output(meta.shape(), meta.dtype(), meta.byte_size());
    return meta.byte_size();
  }
  if (meta.numel() == 0) return 0;
  Shape last = meta.shape();
  for (std::size_t& size : last) --size;
  const std::size_t count = checked_add(meta.storage_index_for(last), 1).value_or(SIZE_MAX);
  return saturating_multiply(count, codec.block_bytes);
}

}  // namespace

TensorData::TensorData() : meta_(TensorMeta::from_shape({0}, DType::F32)) {}

TensorData::TensorData(TensorMeta meta, std::span<const std::byte> storage, Access access,
                       std::shared_ptr<const void> owner)
    : meta_(std::move(meta)), storage_(storage), access_(access), owner_(std::move(owner)) {
  meta_.validate();
  if (const std::size_t needed = bytes_reached(meta_); needed > storage.size()) {
    fail(ErrorCode::ShapeMismatch,
         "{} of shape {} with strides {} and offset {} needs {} bytes, and the storage has {}",
         dtype_name(dtype()), shape(), meta_.strides(), meta_.storage_offset(), needed,
         storage.size());
  }
}

TensorData::TensorData(const TensorData& other) : meta_(other.meta_) {
  const std::span<const std::byte> bytes = other.as_bytes();
  const std::shared_ptr<std::byte> memory = allocate(bytes.size());
  std::ranges::copy(bytes, memory.get());
  storage_ = {memory.get(), bytes.size()};
  owner_ = memory;
}

// Moves swap, so that what is moved from never describes bytes that it does not have.
TensorData::TensorData(TensorData&& other) noexcept : TensorData() { *this = std::move(other); }

TensorData& TensorData::operator=(const TensorData& other) { return *this = TensorData(other); }

TensorData& TensorData::operator=(TensorData&& other) noexcept {
  std::swap(meta_, other.meta_);
  std::swap(storage_, other.storage_);
  std::swap(access_, other.access_);
  std::swap(owner_, other.owner_);
  return *this;
}

TensorData TensorData::uninitialized(TensorMeta meta) {
  check_reachable(meta);
  const std::size_t size = meta.byte_size();
  if (size == SIZE_MAX) meta.validate();
  std::shared_ptr<std::byte> memory = allocate(size);
  const std::span<std::byte> storage(memory.get(), size);
  return borrow_mut(storage, std::move(meta), std::move(memory));
}

TensorData TensorData::from_bytes(std::span<const std::byte> bytes, Shape shape, DType dtype) {
  return from_bytes(bytes, TensorMeta::from_shape(std::move(shape), dtype));
}

TensorData TensorData::from_bytes(std::span<const std::byte> bytes, TensorMeta meta) {
  const TensorData borrowed = borrow(bytes, std::move(meta));
  if (borrowed.meta_.is_contiguous() && borrowed.meta_.storage_offset() == 0) {
    check_output(borrowed.shape(), borrowed.dtype(), bytes.size());
  }
  if (borrowed.dtype() == DType::Bool) {
    const auto bad = std::ranges::find_if(bytes, [](std::byte b) { return b > std::byte{1}; });
    if (bad != bytes.end()) {
      fail(ErrorCode::CastError, "byte {} is {}; a Bool is 0 or 1", bad - bytes.begin(), int(*bad));
    }
  }
  TensorData owned;
  owned = borrowed;
  return owned;
}

TensorData TensorData::borrow(std::span<const std::byte> storage, TensorMeta meta,
                              std::shared_ptr<const void> owner) {
  return {std::move(meta), storage, Access::ReadOnly, std::move(owner)};
}

TensorData TensorData::borrow_mut(std::span<std::byte> storage, TensorMeta meta,
                                  std::shared_ptr<const void> owner) {
  return {std::move(meta), storage, Access::Writable, std::move(owner)};
}

TensorData TensorData::view(TensorMeta meta) const {
  return borrow(as_bytes(), std::move(meta), owner_);
}

TensorData TensorData::view_mut(TensorMeta meta) {
  return borrow_mut(as_mut_bytes(), std::move(meta), owner_);
}

Scheme TensorData::scheme() const {
  Scheme scheme = {dtype()};
  if (const auto& params = meta_.quantization()) {
    const ScaledFormat& format = *codec_of(dtype()).scaled;
    const int middle = (format.lowest + format.highest + 1) / 2;
    const auto is_middle = [&](std::int32_t zero_point) { return zero_point == middle; };
    const bool centred = params->zero_points.empty()
                             ? is_middle(0)
                             : std::ranges::all_of(params->zero_points, is_middle);
    scheme.mapping = centred ? Mapping::Symmetric : Mapping::Affine;
    if (!params->offsets.empty()) scheme.mapping = Mapping::Offset;
    scheme.granularity = params->granularity;
  }
  return scheme;
}

std::span<const std::byte> TensorData::as_bytes() const {
  check_reachable(meta_);
  return storage_;
}

std::span<std::byte> TensorData::as_mut_bytes() {
  check_writable();
  return {const_cast<std::byte*>(as_bytes().data()), storage_.size()};
}

std::vector<std::byte> TensorData::into_bytes() && {
  const TensorData taken = std::move(*this);
  return {taken.as_bytes().begin(), taken.as_bytes().end()};
}

void TensorData::check_count(std::size_t count, const Shape& shape) {
  if (count != saturating_product(shape)) {
    fail(ErrorCode::ShapeMismatch, "shape {} needs {} values, and there are {}", shape,
         saturating_product(shape), count);
  }
}

void TensorData::check_dtype(DType wanted) const {
  if (wanted != dtype()) {
    fail(ErrorCode::TypeMismatch, "the tensor is {}, not {}; {} it, or use iter",
         dtype_name(dtype()), dtype_name(wanted), is_quantized() ? "dequantize" : "convert");
  }
}

void TensorData::check_writable() const {
  if (access_ != Access::Writable) {
    fail(ErrorCode::InvalidArgument, "the tensor is a read-only view; copy it, or use borrow_mut");
  }
}

const std::byte* TensorData::slice_start(DType wanted) const {
  check_dtype(wanted);
  if (num_elements() == 0) return nullptr;
  const std::size_t size = codec_of(wanted).block_bytes;
  const std::byte* start = as_bytes().data() + meta_.storage_offset() * size;
  if (!meta_.is_contiguous() || reinterpret_cast<std::uintptr_t>(start) % size != 0) {
    fail(ErrorCode::CastError, "the elements are not {}; use to_vec or contiguous",
         meta_.is_contiguous() ? "aligned" : "contiguous");
  }
  return start;
}

TensorData TensorData::elements_as(DType wanted) const {
  return is_quantized() ? codes().convert_dtype(wanted) : convert_dtype(wanted);
}

bool TensorData::operator==(const TensorData& other) const {
  if (shape() != other.shape() || dtype() != other.dtype() ||
      meta_.quantization() != other.meta_.quantization()) {
    return false;
  }
  const Tile all = {0, num_elements()};
  return all.count == 0 || std::memcmp(TileReader(*this).bytes(all), TileReader(other).bytes(all),
                                       meta_.byte_size()) == 0;
}

std::string TensorData::debug_string() const {
  std::ostringstream text;
  text << "TensorData { meta: " << meta_;
  if (meta_.device() == Device::Cpu) text << ", elements: " << *this;
  text << " }";
  return text.str();
}

std::ostream& operator<<(std::ostream& out, const TensorData& data) {
  const Codec& codec = codec_of(data.dtype());
  TensorData plain;
  if (!codec.is_plain() && codec.scaled == nullptr && codec.block_format == nullptr) {
    plain = data.view(TensorMeta::from_shape({data.meta().byte_size()}, DType::U8));
  } else if (data.is_quantized() || codec.kind == CodecKind::Scaled) {
    plain = data.is_quantized() ? data.codes() : data.convert<float>();
  } else {
    plain = data.contiguous();
  }
  out << '[';
  for (std::size_t i = 0; i < plain.num_elements(); ++i) {
    out << (i == 0 ? "" : ", ") << element_text(plain.dtype(), plain.as_bytes().data(), i);
  }
  out << ']';
  return data.is_quantized() ? out << ' ' << data.scheme() : out;
}

}  // namespace bitlathe
