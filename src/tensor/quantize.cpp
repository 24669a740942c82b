#include "bitlathe/quantize.h"

#include <fmt/format.h>

#include <cfloat>
#include <mutex>
#include <utility>

#include "codecs/floats.h"
#include "codecs/ranges.h"
#include "codecs/scales.h"
#include "core/fail.h"
#include "tensor/tiles.h"

namespace bitlathe {
namespace {

/// Rows that share scales are ranged and encoded in one visit, if this many values hold them.
constexpr std::size_t kLongestFusedUnit = std::size_t{1} << 16;

/// For a tensor that is known to hold a bad value. Whichever thread met one, this names the first.
[[noreturn]] void refuse_values(const TensorData& tensor, DType dtype, float largest = FLT_MAX) {
  check_values(tensor, largest, fmt::format("quantize to {}", dtype_name(dtype)));
  fail(ErrorCode::InvalidArgument, "the tensor changed while it was being quantized");
}

class TileEncoder {
 public:
  TileEncoder(const TensorData& tensor, const Scheme& scheme, const ScaleLayout& layout,
              std::byte* out)
      : tensor_(tensor),
        codec_(codec_of(scheme.dtype)),
        rule_(code_rule_of(scheme)),
        layout_(layout),
        reader_(tensor),
        writer_(codec_, tensor.meta().row_length(), out) {}

  void encode(Tile tile, const QuantizationParams& params) {
    encode(tile, reader_.values(tile), params);
  }

  /// For a tile that shares no scale with another.
  void choose_and_encode(Tile tile, const ScaleChooser& chooser, QuantizationParams& params) {
    const std::span<const float> values = reader_.values(tile);
    const std::size_t first = find_tile_ranges(layout_, tile, values.data(), extremes_);
    if (!extremes_.read(ranges_)) refuse_values(tensor_, codec_.dtype);
    chooser.choose(ranges_, params, first);
    encode(tile, values, params);
  }

 private:
  void encode(Tile tile, std::span<const float> values, const QuantizationParams& params) {
    const ScaleWindow window = {*codec_.scaled, layout_, params};
    if (!window.encode(tile, values.data(), rule_, writer_.start(tile))) {
      refuse_values(tensor_, codec_.dtype);
    }
    writer_.finish(tile);
  }

  const TensorData& tensor_;
  const Codec& codec_;
  CodeRule rule_;
  const ScaleLayout& layout_;
  TileReader reader_;
  CodeWriter writer_;
  Extremes extremes_;
  std::vector<Range> ranges_;
};

void encode_with(const TensorData& tensor, const Scheme& scheme, const QuantizationParams& params,
                 std::byte* out, const Context& context) {
  const ScaleLayout layout(tensor.shape(), params.granularity);
  for_each_tile(context, Tiles(tensor.meta()), [&] {
    return [&, encoder = TileEncoder(tensor, scheme, layout, out)](Tile tile) mutable {
      encoder.encode(tile, params);
    };
  });
}

QuantizationParams choose_and_encode(const TensorData& tensor, const Scheme& scheme, std::byte* out,
                                     const Context& context) {
  const ScaleLayout layout(tensor.shape(), scheme.granularity);
  if (layout.unit() > kLongestFusedUnit || scaled_format_of(scheme).scale_kind == ScaleKind::Fp8) {
    QuantizationParams params =
        choose_params(find_ranges(tensor, scheme.granularity, context), scheme);
    encode_with(tensor, scheme, params, out, context);
    return params;
  }
  const ScaleChooser chooser(scheme);
  QuantizationParams params = chooser.blank(layout.scale_count());
  const Tiles tiles(tensor.num_elements(), layout.unit(), std::max(layout.unit(), kTileValues));
  for_each_tile(context, tiles, [&] {
    return [&, encoder = TileEncoder(tensor, scheme, layout, out)](Tile tile) mutable {
      encoder.choose_and_encode(tile, chooser, params);
    };
  });
  return params;
}

/// To a type whose bytes alone give the values.
void encode_whole(const TensorData& tensor, const Codec& codec, std::byte* out,
                  const Context& context) {
  for_each_tile(context, Tiles(tensor.meta()), [&] {
    return [&, reader = TileReader(tensor)](Tile tile) mutable {
      const std::span<const float> values = reader.values(tile);
      if (find_unencodable(values, codec.largest))
        refuse_values(tensor, codec.dtype, codec.largest);
      codec.encode({values}, out + byte_offset(codec, tensor.meta().row_length(), tile.begin));
    };
  });
}

/// Gives the meta of what it wrote.
TensorMeta encode(const TensorData& tensor, const Scheme& scheme, std::span<std::byte> out,
                  const Context& context) {
  scheme.validate();
  check_is_float(tensor, "quantize");
  check_output(tensor.shape(), scheme.dtype, out.size());
  TensorMeta meta = TensorMeta::from_shape(tensor.shape(), scheme.dtype);
  const Codec& codec = codec_of(scheme.dtype);
  if (codec.scaled != nullptr) {
    return meta.with_quantization(choose_and_encode(tensor, scheme, out.data(), context));
  }
  encode_whole(tensor, codec, out.data(), context);
  return meta;
}

TensorData room_for(const TensorData& tensor, DType dtype) {
  const std::size_t bytes = TensorMeta::from_shape(tensor.shape(), dtype).byte_size();
  return TensorData::uninitialized(TensorMeta::from_shape({bytes}, DType::U8));
}

TensorData restored_like(const TensorData& original, const TensorData& quantized,
                         const Context& context) {
  TensorData restored = dequantize(quantized, context);
  if (original.dtype() == DType::F32) return restored;
  return restored.convert_dtype(original.dtype(), context);
}

}  // namespace

std::vector<Range> find_ranges(const TensorData& tensor, const Granularity& granularity,
                               const Context& context) {
  const ScaleLayout layout(tensor.shape(), granularity);
  const Tiles tiles(tensor.meta());
  Extremes all;
  all.reset(layout.scale_count());
  std::mutex merging;
  parallel_for(context, tiles.size(), tiles.per_piece(), [&](std::size_t begin, std::size_t end) {
    const auto [first_scale, end_scale] = layout.scales_of(tiles.joined(begin, end));
    Extremes extremes;
    extremes.reset(end_scale - first_scale);
    TileReader reader(tensor);
    for (std::size_t i = begin; i < end; ++i) {
      widen_ranges(layout, tiles[i], reader.values(tiles[i]).data(), extremes, first_scale);
    }
    const std::scoped_lock lock(merging);
    all.merge(extremes, first_scale);
  });
  std::vector<Range> ranges;
  if (!all.read(ranges)) check_values(tensor, FLT_MAX, "find ranges to quantize");
  return ranges;
}

QuantizationParams choose_params(std::span<const Range> ranges, const Scheme& scheme) {
  float largest = 0;
  for (const Range range : ranges) {
    if (!is_finite(range) || range.min > range.max) {
      fail(is_finite(range) ? ErrorCode::InvalidArgument : ErrorCode::NonFinite,
           "cannot choose a scale for the range from {} to {}; it must be finite and in order",
           range.min, range.max);
    }
    largest = std::max(largest, largest_magnitude(range));
  }
  const ScaleChooser chooser(scheme, largest);
  QuantizationParams params = chooser.blank(ranges.size());
  chooser.choose(ranges, params, 0);
  return params;
}

TensorData quantize(const TensorData& tensor, const Scheme& scheme, const Context& context) {
  TensorData bytes = room_for(tensor, scheme.dtype);
  return bytes.view_mut(encode(tensor, scheme, bytes.as_mut_bytes(), context));
}

TensorData quantize(const TensorData& tensor, const Scheme& scheme, QuantizationParams params,
                    const Context& context) {
  TensorData bytes = room_for(tensor, scheme.dtype);
  quantize_into(tensor, scheme, params, bytes.as_mut_bytes(), context);
  return bytes.view_mut(
      TensorMeta::from_shape(tensor.shape(), scheme.dtype).with_quantization(std::move(params)));
}

TensorData quantize(const TensorData& tensor, DType dtype, QuantizationParams params,
                    const Context& context) {
  Scheme scheme = {dtype};
  if (scaled_format_of(scheme).is_integer()) scheme.mapping = Mapping::Affine;
  return quantize(tensor, scheme, std::move(params), context);
}

TensorData quantize_into(const TensorData& tensor, const Scheme& scheme, std::span<std::byte> out,
                         const Context& context) {
  return TensorData::borrow_mut(out, encode(tensor, scheme, out, context));
}

void quantize_into(const TensorData& tensor, const Scheme& scheme, const QuantizationParams& params,
                   std::span<std::byte> out, const Context& context) {
  scheme.validate();
  check_is_float(tensor, "quantize");
  check_params_fit(tensor.shape(), scheme.dtype, params);
  check_stored_params(scheme.dtype, params);
  check_output(tensor.shape(), scheme.dtype, out.size());
  encode_with(tensor, scheme, params, out.data(), context);
}

TensorData dequantize(const TensorData& tensor, const Context& context) {
  TensorData result = TensorData::uninitialized(TensorMeta::from_shape(tensor.shape(), DType::F32));
  dequantize_into(tensor, result.as_mut_slice<float>(), context);
  return result;
}

void dequantize_into(const TensorData& tensor, std::span<float> out, const Context& context) {
  if (!tensor.is_quantized()) check_is_float(tensor, "dequantize");
  check_output(tensor.shape(), DType::F32, out.size_bytes());
  fill_tiles(context, tensor.meta(), codec_of(DType::F32), std::as_writable_bytes(out), [&] {
    return [reader = TileReader(tensor)](Tile tile, std::byte* values) mutable {
      reader.values_into(tile, reinterpret_cast<float*>(values));
    };
  });
}

TensorData fake_quantize(const TensorData& tensor, const Scheme& scheme, const Context& context) {
  return restored_like(tensor, quantize(tensor, scheme, context), context);
}

TensorData fake_quantize(const TensorData& tensor, const Scheme& scheme, QuantizationParams params,
                         const Context& context) {
  return restored_like(tensor, quantize(tensor, scheme, std::move(params), context), context);
}

TensorData TensorData::with_quantization(const Scheme& scheme, const Context& context) const {
  return quantize(*this, scheme, context);
}

TensorData TensorData::dequantize(const Context& context) const {
  if (!is_quantized()) {
    fail(ErrorCode::TypeMismatch, "the tensor is plain {}, not quantized; convert it instead",
         dtype_name(dtype()));
  }
  return bitlathe::dequantize(*this, context);
}

}  // namespace bitlathe
