#include "tensor/tiles.h"

#include <fmt/ranges.h>

#include <cmath>
#include <cstring>

#include "codecs/floats.h"
#include "core/fail.h"
#include "tensor/elements.h"

namespace bitlathe {
namespace {

/// Calls `visit(offset in the tile, index in storage, count, stride)` for each row's part of it.
template <class Visit>
void for_each_line(const TensorMeta& meta, Tile tile, Visit visit) {
  const Shape& shape = meta.shape();
  const Shape& strides = meta.strides();
  for (std::size_t offset = 0; offset < tile.count;) {
    std::size_t rest = tile.begin + offset;
    const std::size_t count =
        std::min(meta.row_length() - rest % meta.row_length(), tile.count - offset);
    std::size_t index = meta.storage_offset();
    for (std::size_t dim = shape.size(); dim-- > 0; rest /= shape[dim]) {
      index += rest % shape[dim] * strides[dim];
    }
    visit(offset, index, count, strides.empty() ? 1 : strides.back());
    offset += count;
  }
}

void copy_strided(std::size_t size, const std::byte* from, std::size_t from_stride, std::byte* to,
                  std::size_t to_stride, std::size_t count) {
  const auto copy = [&](auto bytes) {
    for (std::size_t i = 0; i < count; ++i) {
      std::memcpy(to + i * to_stride * bytes, from + i * from_stride * bytes, bytes);
    }
  };
  if (from_stride == 1 && to_stride == 1) {
    std::memcpy(to, from, count * size);
  } else if (size == 4) {
    copy(std::integral_constant<std::size_t, 4>());
  } else if (size == 2) {
    copy(std::integral_constant<std::size_t, 2>());
  } else {
    copy(size);
  }
}

}  // namespace

void gather(const TensorMeta& meta, const std::byte* storage, Tile tile, std::byte* out) {
  const std::size_t size = codec_of(meta.dtype()).block_bytes;
  for_each_line(meta, tile, [&](auto offset, auto index, auto count, auto stride) {
    copy_strided(size, storage + index * size, stride, out + offset * size, 1, count);
  });
}

void scatter(const TensorMeta& meta, const std::byte* in, Tile tile, std::byte* storage) {
  const std::size_t size = codec_of(meta.dtype()).block_bytes;
  for_each_line(meta, tile, [&](auto offset, auto index, auto count, auto stride) {
    copy_strided(size, in + offset * size, 1, storage + index * size, stride, count);
  });
}

TileReader::TileReader(const TensorData& tensor)
    : meta_(tensor.meta()),
      codec_(codec_of(meta_.dtype())),
      storage_(tensor.as_bytes().data()),
      contiguous_(meta_.is_contiguous()),
      layout_(meta_.shape(),
              meta_.quantization() ? meta_.quantization()->granularity : Granularity()) {}

const std::byte* TileReader::bytes(Tile tile) {
  if (contiguous_) {
    return storage_ + meta_.storage_offset() * codec_.block_bytes +
           byte_offset(codec_, meta_.row_length(), tile.begin);
  }
  std::byte* gathered = gathered_.take(tile.count * codec_.block_bytes).data();
  gather(meta_, storage_, tile, gathered);
  return gathered;
}

const std::uint8_t* TileReader::codes(Tile tile) {
  if (codec_.block_values == 1) return reinterpret_cast<const std::uint8_t*>(bytes(tile));
  std::uint8_t* codes = codes_.take(tile.count).data();
  unpack_tile(codec_, meta_.row_length(), tile, bytes(tile), codes);
  return codes;
}

std::span<const float> TileReader::values(Tile tile) {
  if (meta_.dtype() == DType::F32 &&
      (!contiguous_ || reinterpret_cast<std::uintptr_t>(storage_) % alignof(float) == 0)) {
    return {reinterpret_cast<const float*>(bytes(tile)), tile.count};
  }
  const std::span<float> values = values_.take(tile.count);
  values_into(tile, values.data());
  return values;
}

void TileReader::values_into(Tile tile, float* out) {
  const std::span<float> values(out, tile.count);
  if (codec_.decode != nullptr) {
    codec_.decode(bytes(tile), values);
  } else if (codec_.kind == CodecKind::Integer) {
    convert_elements(meta_.dtype(), bytes(tile), tile.count, DType::F32,
                     reinterpret_cast<std::byte*>(out));
  } else if (const ScaledFormat* format = codec_.scaled) {
    ScaleWindow{*format, layout_, params_or_unit(meta_.quantization())}.decode(tile, codes(tile),
                                                                               out);
  } else {
    fail(ErrorCode::Unsupported,
         "{} cannot be decoded; `bitlathe schemes` lists the types that can", codec_.name);
  }
}

std::uint8_t* CodeWriter::start(Tile tile) {
  if (codec_.block_values == 1) return reinterpret_cast<std::uint8_t*>(out_) + tile.begin;
  return codes_.take(tile.count).data();
}

void CodeWriter::finish(Tile tile) {
  if (codec_.block_values == 1) return;
  pack_tile(codec_, row_length_, tile, codes_.take(tile.count).data(),
            out_ + byte_offset(codec_, row_length_, tile.begin));
}

void check_values(const TensorData& tensor, float largest, std::string_view action) {
  TileReader reader(tensor);
  const Tiles tiles(tensor.meta());
  for (std::size_t i = 0; i < tiles.size(); ++i) {
    const std::span<const float> values = reader.values(tiles[i]);
    const auto bad = find_unencodable(values, largest);
    if (!bad) continue;
    const std::size_t index = tiles[i].begin + *bad;
    if (std::isfinite(values[*bad])) {
      fail(ErrorCode::OutOfRange,
           "cannot {}: element {} is {}, above the limit of {}; use a wider type", action, index,
           values[*bad], largest);
    }
    fail(ErrorCode::NonFinite, "cannot {}: element {} is {} as f32; values must be finite", action,
         index, values[*bad]);
  }
}

const QuantizationParams& params_or_unit(const std::optional<QuantizationParams>& params) {
  static const QuantizationParams unit = {{1}};
  return params ? *params : unit;
}

void check_is_float(const TensorData& tensor, std::string_view operation) {
  if (tensor.is_quantized() || codec_of(tensor.dtype()).kind == CodecKind::Integer) {
    fail(ErrorCode::TypeMismatch, "{} needs floats, and the tensor is {}; {} it first", operation,
         dtype_name(tensor.dtype()), tensor.is_quantized() ? "dequantize" : "convert");
  }
}

void check_output(const Shape& shape, DType dtype, std::size_t bytes) {
  const TensorMeta meta = TensorMeta::from_shape(shape, dtype);
  const Codec& codec = codec_of(dtype);
  if (codec.scaled == nullptr && meta.row_length() % codec.block_values != 0) {
    fail(ErrorCode::ShapeMismatch, "shape {} has rows of {}; {} needs a multiple of {}", shape,
         meta.row_length(), codec.name, codec.block_values);
  }
  if (bytes != meta.byte_size()) {
    fail(ErrorCode::ShapeMismatch, "shape {} takes {} bytes as {}, and the buffer has {}", shape,
         meta.byte_size(), codec.name, bytes);
  }
}

}  // namespace bitlathe
