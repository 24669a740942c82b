#include "files/stored/decoded.h"

#include <algorithm>
#include <utility>

#include "core/fail.h"
#include "files/stored/stored_params.h"
#include "tensor/elements.h"
#include "tensor/tiles.h"

namespace bitlathe {
namespace {

void decode_scaled(const StoredTensor& source, Tile tile, const std::byte* stored, float* values) {
  const Codec& codec = codec_of(source.meta.dtype());
  const ScaleLayout layout(source.meta.shape(),
                           source.params ? source.params->granularity : Granularity());
  const auto [first, end] = layout.scales_of(tile);
  std::optional<QuantizationParams> params;
  if (source.params) params = source.params->read(source, first, end);
  Scratch<std::uint8_t> scratch;
  std::uint8_t* codes = scratch.take(tile.count).data();
  unpack_tile(codec, source.meta.row_length(), tile, stored, codes);
  ScaleWindow{*codec.scaled, layout, params_or_unit(params), first}.decode(tile, codes, values);
}

void read_values(const StoredTensor& source, std::size_t offset, std::span<std::byte> out) {
  if (out.empty()) return;
  const Codec& codec = codec_of(source.meta.dtype());
  const std::size_t row = source.meta.row_length();
  const Tile tile = {offset / sizeof(float), out.size() / sizeof(float)};
  Scratch<std::byte> scratch;
  const std::span<std::byte> stored = scratch.take(byte_count(codec, row, tile));
  source.read(byte_offset(codec, row, tile.begin), stored);

  Scratch<float> aligned;
  const bool is_aligned = reinterpret_cast<std::uintptr_t>(out.data()) % alignof(float) == 0;
  const std::span<float> values = is_aligned
                                      ? std::span(reinterpret_cast<float*>(out.data()), tile.count)
                                      : aligned.take(tile.count);
  if (codec.scaled != nullptr) {
    decode_scaled(source, tile, stored.data(), values.data());
  } else if (codec.decode != nullptr) {
    codec.decode(stored.data(), values);
  } else {
    convert_elements(codec.dtype, stored.data(), tile.count, DType::F32,
                     std::as_writable_bytes(values).data());
  }
  if (!is_aligned) std::ranges::copy(std::as_bytes(values), out.begin());
}

}  // namespace

bool hold_the_same(const StoredTensor& a, const StoredTensor& b) {
  if (a.meta != b.meta) return false;
  if (a.meta.numel() == 0) return true;
  const std::size_t row_bytes = codec_of(a.meta.dtype()).row_bytes(a.meta.row_length());
  const std::size_t step = ((std::size_t{1} << 18) / row_bytes + 1) * row_bytes;
  std::string from_a;
  std::string from_b;
  for (std::size_t offset = 0; offset < a.meta.byte_size() && from_a == from_b; offset += step) {
    from_a.resize(std::min(step, a.meta.byte_size() - offset));
    from_b.resize(from_a.size());
    a.read(offset, std::as_writable_bytes(std::span(from_a)));
    b.read(offset, std::as_writable_bytes(std::span(from_b)));
  }
  return from_a == from_b;
}

bool can_decode(DType dtype) {
  const Codec& codec = codec_of(dtype);
  return codec.is_plain() || codec.scaled != nullptr || codec.decode != nullptr;
}

StoredTensor as_f32(StoredTensor source) {
  const Codec& codec = codec_of(source.meta.dtype());
  if (codec.dtype == DType::F32) return source;
  if (!can_decode(codec.dtype)) {
    fail(ErrorCode::Unsupported,
         "tensor \"{}\" is stored as {}, which bitlathe cannot decode; `bitlathe schemes` lists "
         "the types that it can",
         source.name, codec.name);
  }
  StoredTensor decoded = {source.name,
                          TensorMeta::from_shape(source.meta.shape(), DType::F32),
                          {},
                          source.rows_per_read};
  decoded.read = std::bind_front(read_values, std::move(source));
  return decoded;
}

StoredTensor recoded(StoredTensor source, DType dtype) {
  StoredTensor values = as_f32(std::move(source));
  const auto read = [&codec = codec_of(dtype), floats = values.read](std::size_t offset,
                                                                     std::span<std::byte> out) {
    std::vector<float> range(out.size() / codec.block_bytes * codec.block_values);
    floats(offset / codec.block_bytes * codec.block_values * sizeof(float),
           std::as_writable_bytes(std::span(range)));
    codec.encode({range}, out.data());
  };
  return {std::move(values.name), TensorMeta::from_shape(values.meta.shape(), dtype), read,
          values.rows_per_read};
}

TensorData load_stored(const StoredTensor& tensor, const Context& context) {
  TensorMeta meta = tensor.meta;
  if (const auto& params = tensor.params) {
    meta = meta.with_quantization(params->read(tensor, 0, params->parts[Scales]->meta.numel()));
  }
  TensorData data = TensorData::uninitialized(std::move(meta));
  const std::span<std::byte> bytes = data.as_mut_bytes();
  const std::size_t piece = block_bytes(data.dtype()) << 22;
  parallel_for(context, bytes.size(), piece, [&](std::size_t begin, std::size_t end) {
    tensor.read(begin, bytes.subspan(begin, end - begin));
  });
  return data.dtype() == DType::Bool ? TensorData::from_bytes(bytes, data.meta()) : std::move(data);
}

}  // namespace bitlathe
