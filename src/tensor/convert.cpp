// Changing how elements are stored, without scales.
#include <fmt/ranges.h>

#include <cmath>
#include <cstring>

#include "bitlathe/quantize.h"
#include "codecs/blocks/block_format.h"
#include "codecs/small_floats.h"
#include "core/fail.h"
#include "tensor/elements.h"
#include "tensor/tiles.h"

namespace bitlathe {
namespace {

bool fits_f32(const Codec& codec) {
  return codec.kind != CodecKind::Integer && codec.block_bytes <= sizeof(float);
}

class TileConverter {
 public:
  TileConverter(const TensorData& tensor, DType dtype)
      : from_(codec_of(tensor.dtype())),
        to_(codec_of(dtype)),
        row_(tensor.meta().row_length()),
        reader_(tensor) {}

  void operator()(Tile tile, std::byte* out) {
    if (to_.scaled != nullptr && to_.block_values == 1) {
      narrow_to_small_floats(*to_.scaled, narrowable_values(tile),
                             reinterpret_cast<std::uint8_t*>(out));
    } else if (to_.scaled != nullptr) {
      const std::span<const float> values = narrowable_values(tile);
      refuse_nan(values, tile);
      std::uint8_t* codes = codes_.take(tile.count).data();
      narrow_to_small_floats(*to_.scaled, values, codes);
      pack_tile(to_, row_, tile, codes, out);
    } else if (to_.dtype == DType::F32 &&
               reinterpret_cast<std::uintptr_t>(out) % alignof(float) == 0) {
      reader_.values_into(tile, reinterpret_cast<float*>(out));
    } else if (to_.kind == CodecKind::Float && to_.block_bytes < sizeof(float)) {
      to_.encode({narrowable_values(tile)}, out);
    } else {
      const DType from = fits_f32(from_) ? DType::F32 : from_.dtype;
      const std::byte* in =
          fits_f32(from_) ? std::as_bytes(reader_.values(tile)).data() : reader_.bytes(tile);
      if (const auto bad = convert_elements(from, in, tile.count, to_.dtype, out)) {
        refuse(tile.begin + *bad, element_text(from, in, *bad));
      }
    }
  }

 private:
  /// Floats that round to a narrower type as the elements themselves would.
  std::span<const float> narrowable_values(Tile tile) {
    if (fits_f32(from_)) return reader_.values(tile);
    const std::span<float> values = odd_.take(tile.count);
    const std::byte* in = reader_.bytes(tile);
    with_element_type(from_.dtype, [&]<class E>(E) {
      for (std::size_t i = 0; i < tile.count; ++i) values[i] = round_to_odd(load_wide<E>(in, i));
    });
    return values;
  }

  void refuse_nan(std::span<const float> values, Tile tile) const {
    const auto bad = std::ranges::find_if(values, [](float value) { return std::isnan(value); });
    if (bad != values.end()) refuse(tile.begin + (bad - values.begin()), "NaN");
  }

  [[noreturn]] void refuse(std::size_t index, const std::string& value) const {
    fail(value == "NaN" ? ErrorCode::NonFinite : ErrorCode::OutOfRange,
         "cannot convert {} to {}, which cannot hold element {}, {}; use a wider type", from_.name,
         to_.name, index, value);
  }

  const Codec& from_;
  const Codec& to_;
  std::size_t row_;
  TileReader reader_;
  Scratch<std::uint8_t> codes_;
  Scratch<float> odd_;
};

void copy_elements(const TensorData& tensor, std::span<std::byte> out, const Context& context) {
  const TensorMeta& meta = tensor.meta();
  if (out.empty()) return;
  if (meta.is_contiguous()) {
    const std::byte* in = TileReader(tensor).bytes({0, meta.numel()});
    parallel_for(context, out.size(), 8 * kPieceValues, [&](std::size_t begin, std::size_t end) {
      std::memcpy(out.data() + begin, in + begin, end - begin);
    });
    return;
  }
  const std::size_t size = codec_of(meta.dtype()).block_bytes;
  parallel_for(context, meta.numel(), kPieceValues, [&](std::size_t begin, std::size_t end) {
    gather(meta, tensor.as_bytes().data(), {begin, end - begin}, out.data() + begin * size);
  });
}

TensorData codes_of_blocks(const TensorData& tensor, const BlockFormat& format) {
  TensorData result = TensorData::uninitialized(TensorMeta::from_shape(tensor.shape(), DType::I8));
  const std::span<std::int8_t> codes = result.as_mut_slice<std::int8_t>();
  BlockTile tile;
  for (std::size_t first = 0; first < codes.size(); first += BlockTile::kValues) {
    const std::size_t count = std::min(BlockTile::kValues, codes.size() - first);
    format.unpack(&tensor.as_bytes()[first / format.block_values * format.block_bytes],
                  count / format.block_values, tile);
    std::copy_n(tile.codes.begin(), count, &codes[first]);
  }
  return result;
}

void check_convertible(const TensorData& tensor, DType dtype) {
  const Codec& to = codec_of(dtype);
  if (dtype != tensor.dtype() && to.kind == CodecKind::Foreign)
    fail(ErrorCode::Unsupported, "cannot convert to {}, which bitlathe only reads", to.name);
  const bool is_plain = to.scaled != nullptr ? to.scaled->stands_alone() : to.is_plain();
  if (dtype != tensor.dtype() && (tensor.is_quantized() || !is_plain)) {
    fail(ErrorCode::TypeMismatch, "cannot convert {} to {}; use {} for quantized types",
         dtype_name(tensor.dtype()), to.name, tensor.is_quantized() ? "dequantize" : "quantize");
  }
}

}  // namespace

void convert_into(const TensorData& tensor, DType dtype, std::span<std::byte> out,
                  const Context& context) {
  check_convertible(tensor, dtype);
  check_output(tensor.shape(), dtype, out.size());
  if (dtype == tensor.dtype()) {
    copy_elements(tensor, out, context);
    return;
  }
  fill_tiles(context, tensor.meta(), codec_of(dtype), out,
             [&] { return TileConverter(tensor, dtype); });
}

TensorData TensorData::convert_dtype(DType dtype, const Context& context) const {
  check_convertible(*this, dtype);
  TensorData result =
      uninitialized(TensorMeta::from_shape(shape(), dtype).with_quantization(meta_.quantization()));
  convert_into(*this, dtype, result.as_mut_bytes(), context);
  return result;
}

TensorData TensorData::contiguous(const Context& context) const {
  return convert_dtype(dtype(), context);
}

void TensorData::assign(const TensorData& values, const Context& context) {
  if (values.shape() != shape()) {
    fail(ErrorCode::ShapeMismatch, "cannot assign shape {} to shape {}; they must be equal",
         values.shape(), shape());
  }
  if (is_quantized() || values.is_quantized() || codec_of(dtype()).block_values != 1) {
    fail(ErrorCode::TypeMismatch, "cannot assign {} to {}; both must be plain types",
         dtype_name(values.dtype()), dtype_name(dtype()));
  }
  std::byte* storage = as_mut_bytes().data();
  // Through a copy and on one thread, as the two may overlap, and strides may too.
  const TensorData converted = values.convert_dtype(dtype(), context);
  scatter(meta_, converted.as_bytes().data(), {0, num_elements()}, storage);
}

TensorData TensorData::codes() const {
  if (const BlockFormat* blocks = codec_of(dtype()).block_format)
    return codes_of_blocks(*this, *blocks);
  const ScaledFormat* format = codec_of(dtype()).scaled;
  if (format == nullptr) {
    fail(ErrorCode::TypeMismatch, "{} has no codes that bitlathe can read; use as_bytes",
         dtype_name(dtype()));
  }
  TensorData result =
      uninitialized(TensorMeta::from_shape(shape(), format->lowest < 0 ? DType::I8 : DType::U8));
  std::byte* out = result.as_mut_bytes().data();
  const int sign_bit = -format->lowest;
  TileReader reader(*this);
  const Tiles tiles(meta_);
  for (std::size_t i = 0; i < tiles.size(); ++i) {
    out = std::ranges::transform(std::span(reader.codes(tiles[i]), tiles[i].count), out,
                                 [&](int code) { return std::byte((code ^ sign_bit) - sign_bit); })
              .out;
  }
  return result;
}

TensorData TensorData::quantized(const TensorData& codes, DType dtype, QuantizationParams params) {
  TensorData result = uninitialized(
      TensorMeta::from_shape(codes.shape(), dtype).with_quantization(std::move(params)));
  if (codec_of(codes.dtype()).kind != CodecKind::Integer) {
    fail(ErrorCode::TypeMismatch, "codes must be plain integers, and these are {}",
         dtype_name(codes.dtype()));
  }
  const Codec& codec = codec_of(dtype);
  const int mask = (1 << codec.scaled->bits) - 1;
  const int lowest = codec.scaled->lowest;
  TileReader reader(codes);
  CodeWriter writer(codec, codes.meta().row_length(), result.as_mut_bytes().data());
  const Tiles tiles(codes.meta());
  for (std::size_t i = 0; i < tiles.size(); ++i) {
    const Tile tile = tiles[i];
    std::uint8_t* out = writer.start(tile);
    for (const float code : reader.values(tile)) {
      if (code < static_cast<float>(lowest) || code > static_cast<float>(lowest + mask)) {
        fail(ErrorCode::OutOfRange, "a code is {}; those of {} run from {} to {}", code, codec.name,
             lowest, lowest + mask);
      }
      *out++ = static_cast<std::uint8_t>(static_cast<int>(code) & mask);
    }
    writer.finish(tile);
  }
  return result;
}

}  // namespace bitlathe
