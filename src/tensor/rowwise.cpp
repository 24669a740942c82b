#include "bitlathe/rowwise.h"

#include <fmt/ranges.h>

#include "bitlathe/quantize.h"
#include "codecs/integer_codes.h"
#include "codecs/ranges.h"
#include "core/fail.h"
#include "tensor/tiles.h"

namespace bitlathe::rowwise {
namespace {

Granularity rows_of(const Shape& shape) {
  if (shape.empty()) {
    fail(ErrorCode::ShapeMismatch, "a tensor of rank 0 has no rows; give it shape [1]");
  }
  return shape.size() == 1 ? Granularity::per_tensor() : Granularity::per_channel(0);
}

void check_size(const Shape& size, std::size_t count) {
  if (size.size() != 2 || saturating_product(size) != count) {
    fail(ErrorCode::ShapeMismatch, "size {} must be [rows, columns], with a product of {}", size,
         count);
  }
}

void check_room(std::size_t codes, std::size_t values) {
  if (codes < values) {
    fail(ErrorCode::ShapeMismatch, "there are {} values, and the buffer has room for {} codes",
         values, codes);
  }
}

QuantizationParams thresholds_of(std::span<const Range> ranges) {
  QuantizationParams thresholds;
  for (const Range range : ranges) {
    if (!is_finite(range)) {
      fail(ErrorCode::NonFinite, "the range from {} to {} must be finite", range.min, range.max);
    }
    thresholds.scales.push_back(largest_magnitude(range));
  }
  return thresholds;
}

Range extremes_of(std::span<const float> values) {
  if (values.empty()) fail(ErrorCode::InvalidArgument, "an empty range has no extremes");
  return find_ranges(TensorData::borrow(values, {values.size()}), Granularity::per_tensor())[0];
}

void restore(const Shape& shape, std::span<float> values, std::span<const std::int8_t> codes,
             std::span<const Range> ranges, const Context& context) {
  const ScaleLayout layout(shape, rows_of(shape));
  check_room(codes.size(), values.size());
  if (ranges.size() != layout.scale_count()) {
    fail(ErrorCode::ShapeMismatch, "there are {} rows and {} ranges; give one for each row",
         layout.scale_count(), ranges.size());
  }
  const QuantizationParams thresholds = thresholds_of(ranges);
  const auto* in = reinterpret_cast<const std::uint8_t*>(codes.data());
  parallel_for(context, values.size(), kPieceValues, [&](std::size_t begin, std::size_t end) {
    ScaleWindow{kThresholdCodes, layout, thresholds}.decode({begin, end - begin}, in + begin,
                                                            &values[begin]);
  });
}

}  // namespace

float find_max(std::span<const float> values) { return extremes_of(values).max; }

float find_min(std::span<const float> values) { return extremes_of(values).min; }

std::int8_t quantize(float value, Range range) {
  const QuantizationParams threshold = thresholds_of({&range, 1});
  std::uint8_t code = 0;
  if (!ScaleWindow{kThresholdCodes, ScaleLayout({}, {}), threshold}.encode({0, 1}, &value, {},
                                                                           &code)) {
    fail(ErrorCode::NonFinite, "cannot quantize {}; it must be finite", value);
  }
  return static_cast<std::int8_t>(code);
}

float dequantize(std::int8_t code, Range range) {
  float value = 0;
  dequantize({&value, 1}, {&code, 1}, range);
  return value;
}

Range quantize(std::span<const float> values, std::span<std::int8_t> codes,
               const Context& context) {
  return quantize(TensorData::borrow(values, {values.size()}), codes, context)[0];
}

void dequantize(std::span<float> values, std::span<const std::int8_t> codes, Range range,
                const Context& context) {
  restore({values.size()}, values, codes, {&range, 1}, context);
}

std::vector<Range> quantize(std::span<const float> values, std::span<std::int8_t> codes,
                            const Shape& size, const Context& context) {
  check_size(size, values.size());
  return quantize(TensorData::borrow(values, size), codes, context);
}

void dequantize(std::span<float> values, std::span<const std::int8_t> codes,
                std::span<const Range> ranges, const Shape& size, const Context& context) {
  check_size(size, values.size());
  restore(size, values, codes, ranges, context);
}

std::vector<Range> quantize(const TensorData& tensor, std::span<std::int8_t> codes,
                            const Context& context) {
  const Granularity rows = rows_of(tensor.shape());
  const ScaleLayout layout(tensor.shape(), rows);
  check_is_float(tensor, "quantize");
  check_room(codes.size(), tensor.num_elements());
  if (tensor.num_elements() == 0 && layout.scale_count() != 0) {
    fail(ErrorCode::InvalidArgument, "the rows of shape {} are empty, so they have no range",
         tensor.shape());
  }
  std::vector<Range> ranges = find_ranges(tensor, rows, context);
  const QuantizationParams thresholds = thresholds_of(ranges);
  auto* out = reinterpret_cast<std::uint8_t*>(codes.data());
  const ScaleWindow window = {kThresholdCodes, layout, thresholds};
  for_each_tile(context, Tiles(tensor.meta()), [&] {
    return [&, reader = TileReader(tensor)](Tile tile) mutable {
      // Finding the ranges has shown every value to be finite.
      static_cast<void>(window.encode(tile, reader.values(tile).data(), {}, out + tile.begin));
    };
  });
  return ranges;
}

void dequantize(TensorData& tensor, std::span<const std::int8_t> codes,
                std::span<const Range> ranges, const Context& context) {
  check_is_float(tensor, "the output of dequantize");
  TensorData values = TensorData::uninitialized(TensorMeta::from_shape(tensor.shape(), DType::F32));
  restore(tensor.shape(), values.as_mut_slice<float>(), codes, ranges, context);
  tensor.assign(values, context);
}

double loss(std::span<const float> before, std::span<const float> after) {
  ErrorMeasures measures;
  measures.add(before, after);
  return measures.l1_loss();
}

double loss(const TensorData& before, const TensorData& after, const Context& context) {
  return measure_error(before, after, context).relative_l1_loss();
}

}  // namespace bitlathe::rowwise
