#include "bitlathe/quantized_matrix.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <ostream>

#include "bitlathe/quantize.h"
#include "codecs/ranges.h"
#include "core/fail.h"
#include "tensor/tiles.h"

namespace bitlathe {
namespace {

using enum QuantizationMethod;

struct Method {
  std::string_view name;
  DType data_type;
  Mapping mapping;
  bool per_column = false;
};

// In the order of QuantizationMethod.
constexpr auto kMethods = std::to_array<Method>({
    {"Uniform", DType::QInt8, Mapping::Offset},
    {"PowerOfTwo", DType::QInt8, Mapping::Offset},
    {"Affine", DType::QInt8, Mapping::Affine},
    {"Symmetric", DType::QInt8, Mapping::Symmetric},
    {"Int4", DType::QInt4, Mapping::Symmetric},
    {"UInt4", DType::QUInt4, Mapping::Offset},
    {"Float16", DType::F16, Mapping::Symmetric},
    {"BFloat16", DType::BF16, Mapping::Symmetric},
    {"PerChannelSymmetric", DType::QInt8, Mapping::Symmetric, true},
    {"PerChannelAffine", DType::QInt8, Mapping::Affine, true},
});

const Method& row_of(QuantizationMethod method) {
  const auto index = static_cast<std::size_t>(method);
  if (index >= kMethods.size()) fail(ErrorCode::InvalidArgument, "{} is not a method", index);
  return kMethods[index];
}

bool is_float(DType data_type) { return codec_of(data_type).kind == CodecKind::Float; }

TensorMeta cells_of(std::size_t rows, std::size_t cols, DType data_type) {
  if (is_float(data_type)) return TensorMeta::from_shape({rows, cols}, data_type);
  return TensorMeta::from_shape({rows, codec_of(data_type).row_bytes(cols)}, DType::I8);
}

void check_rank(const TensorData& tensor, std::size_t rank) {
  if (tensor.shape().size() != rank) {
    fail(ErrorCode::ShapeMismatch, "a {} has rank {}, and the tensor has shape {}",
         rank == 1 ? "vector" : "matrix", rank, tensor.shape());
  }
}

void check_bits(int bits) {
  if (bits < 2 || bits > 8) {
    fail(ErrorCode::InvalidArgument, "cannot quantize to {} bits; use 2 to 8", bits);
  }
}

/// What is added to an unsigned code to store it.
int storage_shift(const MatrixParams& params) {
  return params.bits == 8 && row_of(params.method).mapping != Mapping::Symmetric ? -128 : 0;
}

QuantizationParams engine_params(const MatrixParams& params) {
  const Method& method = row_of(params.method);
  check_bits(params.bits);
  QuantizationParams result = {{params.scale}};
  std::span<const std::int64_t> zero_points(&params.zero_point, 1);
  if (method.per_column) {
    result = {.scales = params.channel_scales, .granularity = Granularity::per_channel(1)};
    zero_points = params.channel_zero_points;
  }
  if (method.mapping == Mapping::Offset) {
    result.zero_points = {storage_shift(params)};
    result.offsets = {params.min_val};
  } else if (method.mapping == Mapping::Affine) {
    if (zero_points.size() != result.scales.size()) {
      fail(ErrorCode::QuantizationVectorLengthMismatch,
           "there are {} scales and {} zero points; give one for each scale", result.scales.size(),
           zero_points.size());
    }
    // Data that lies all on one side of zero has a zero point that is no code: the rest of the way
    // to it becomes an offset.
    for (std::size_t i = 0; i < zero_points.size(); ++i) {
      const std::int64_t code = std::clamp<std::int64_t>(zero_points[i], 0, (1 << params.bits) - 1);
      result.zero_points.push_back(static_cast<std::int32_t>(code) + storage_shift(params));
      if (code == zero_points[i]) continue;
      result.offsets.resize(zero_points.size());
      result.offsets[i] =
          static_cast<float>((double(code) - double(zero_points[i])) * result.scales[i]);
    }
  }
  return result;
}

Scheme engine_scheme(const MatrixParams& params) {
  const Method& method = row_of(params.method);
  const bool stays_unsigned = method.mapping != Mapping::Symmetric && params.bits < 8;
  // Rounding x / s + z away from zero, where codes are not negative, is rounding x / s upward.
  return {.dtype =
              stays_unsigned && method.data_type == DType::QInt8 ? DType::QUInt8 : method.data_type,
          .mapping = method.mapping,
          .rounding =
              method.mapping == Mapping::Affine ? Rounding::TiesUpward : Rounding::TiesAwayFromZero,
          .bits = params.bits};
}

float next_power_of_two(float scale) {
  int exponent = 0;
  return std::frexp(scale, &exponent) == 0.5F ? scale : std::ldexp(1.0F, exponent);
}

Range finite_extremes(const TensorData& matrix) {
  Range range = {INFINITY, -INFINITY};
  TileReader reader(matrix);
  const Tiles tiles(matrix.meta());
  const auto widen = [&](Range part) {
    if (is_finite(part)) range = {std::min(range.min, part.min), std::max(range.max, part.max)};
    return is_finite(part);
  };
  for (std::size_t i = 0; i < tiles.size(); ++i) {
    const std::span<const float> values = reader.values(tiles[i]);
    if (widen(range_of(values))) continue;
    for (const float value : values) widen({value, value});
  }
  return is_finite(range) ? range : Range();
}

/// Fills in the extremes, scales and zero points of an integer method.
void choose_scales(const TensorData& matrix, MatrixParams& params, const Context& context) {
  const Method& method = row_of(params.method);
  const std::vector<Range> ranges = find_ranges(
      matrix, method.per_column ? Granularity::per_channel(1) : Granularity::per_tensor(), context);
  if (ranges.empty()) return;
  params.min_val = std::ranges::min(ranges, {}, &Range::min).min;
  params.max_val = std::ranges::max(ranges, {}, &Range::max).max;

  // These affine methods do not stretch their range to zero, so they take the offset's scale.
  Scheme scheme = engine_scheme(params);
  if (method.mapping == Mapping::Affine) scheme.mapping = Mapping::Offset;
  std::vector<float> scales = choose_params(ranges, scheme).scales;
  if (params.method == PowerOfTwo) scales[0] = next_power_of_two(scales[0]);
  std::vector<std::int64_t> zero_points;
  for (std::size_t i = 0; method.mapping == Mapping::Affine && i < ranges.size(); ++i) {
    // A constant is a whole number of steps only if the step is its own size.
    if (ranges[i].min == ranges[i].max && ranges[i].min != 0) scales[i] = std::abs(ranges[i].min);
    zero_points.push_back(std::llround(-ranges[i].min / scales[i]));
  }
  if (method.per_column) {
    params.channel_scales = std::move(scales);
    params.channel_zero_points = std::move(zero_points);
  } else {
    params.scale = scales[0];
    params.zero_point = zero_points.empty() ? 0 : zero_points[0];
  }
}

TensorData joined(const QuantizedData2D& data, DType data_type, Shape shape,
                  const MatrixParams& params) {
  if (data_type != params.data_type || data_type != row_of(params.method).data_type) {
    fail(ErrorCode::TypeMismatch, "the data is {}, and the parameters are those of {} in {}",
         dtype_name(data_type), row_of(params.method).name, dtype_name(params.data_type));
  }
  const TensorMeta meta = TensorMeta::from_shape(std::move(shape), data_type);
  return data.cells().view(is_float(data_type) ? meta
                                               : meta.with_quantization(engine_params(params)));
}

}  // namespace

QuantizedData2D::QuantizedData2D(TensorData cells) : cells_(std::move(cells)) {
  check_rank(cells_, 2);
  const DType dtype = cells_.dtype();
  if (dtype != DType::I8 && dtype != DType::F16 && dtype != DType::BF16) {
    fail(ErrorCode::TypeMismatch, "cells are i8, f16 or bf16, not {}", dtype_name(dtype));
  }
  if (cells_.meta() != TensorMeta::from_shape(cells_.shape(), dtype)) cells_ = cells_.contiguous();
}

QuantizedData2D::Variant QuantizedData2D::variant() const noexcept {
  if (cells_.dtype() == DType::I8) return Variant::Int8;
  return cells_.dtype() == DType::F16 ? Variant::Float16 : Variant::BFloat16;
}

QuantizedMatrix::QuantizedMatrix(QuantizedData2D data, std::size_t rows, std::size_t cols,
                                 DType data_type)
    : data_(std::move(data)), cols_(cols), data_type_(data_type) {
  if (std::ranges::find(kMethods, data_type, &Method::data_type) == kMethods.end()) {
    fail(ErrorCode::TypeMismatch, "a quantized matrix is int8, int4, uint4, f16 or bf16, not {}",
         dtype_name(data_type));
  }
  const TensorData& cells = data_.cells();
  if (const TensorMeta needed = cells_of(rows, cols, data_type); needed != cells.meta()) {
    fail(needed.dtype() == cells.dtype() ? ErrorCode::ShapeMismatch : ErrorCode::TypeMismatch,
         "{} by {} values of {} need {} cells of shape {}, not {} cells of shape {}", rows, cols,
         dtype_name(data_type), dtype_name(needed.dtype()), needed.shape(),
         dtype_name(cells.dtype()), cells.shape());
  }
}

std::int8_t QuantizedMatrix::get_i8(std::size_t row, std::size_t col) const {
  if (is_float(data_type_)) {
    fail(ErrorCode::TypeMismatch, "{} storage has no codes; use get_f32", dtype_name(data_type_));
  }
  return static_cast<std::int8_t>(get_f32(row, col));
}

float QuantizedMatrix::get_f32(std::size_t row, std::size_t col) const {
  const Codec& codec = codec_of(data_type_);
  const TensorMeta meta = TensorMeta::from_shape(shape(), data_type_);
  const std::size_t within = col % codec.block_values;
  const Tile cell = {meta.storage_index_for({row, col}) - within, within + 1};
  const TensorData unscaled = data_.cells().view(
      is_float(data_type_) ? meta : meta.with_quantization(QuantizationParams{{1}}));
  return TileReader(unscaled).values(cell).back();
}

std::pair<QuantizedMatrix, MatrixParams> quantize_matrix(const TensorData& matrix, int bits,
                                                         QuantizationMethod method,
                                                         const Context& context) {
  check_rank(matrix, 2);
  check_is_float(matrix, "quantize");
  const DType data_type = row_of(method).data_type;
  MatrixParams params = {.bits = data_type == DType::QInt8
                                     ? bits
                                     : static_cast<int>(codec_of(data_type).bits_per_value()),
                         .method = method,
                         .data_type = data_type};
  const std::size_t rows = matrix.shape()[0];
  const std::size_t cols = matrix.shape()[1];
  TensorData cells = TensorData::uninitialized(cells_of(rows, cols, data_type));
  if (is_float(data_type)) {
    const Range range = finite_extremes(matrix);
    params.min_val = range.min;
    params.max_val = range.max;
    convert_into(matrix, data_type, cells.as_mut_bytes(), context);
  } else {
    check_bits(params.bits);
    choose_scales(matrix, params, context);
    quantize_into(matrix, engine_scheme(params), engine_params(params), cells.as_mut_bytes(),
                  context);
  }
  return {QuantizedMatrix(QuantizedData2D(std::move(cells)), rows, cols, data_type),
          std::move(params)};
}

std::pair<QuantizedMatrix, MatrixParams> quantize_matrix_per_channel(const TensorData& matrix,
                                                                     int bits,
                                                                     QuantizationMethod method,
                                                                     const Context& context) {
  if (!row_of(method).per_column) {
    fail(ErrorCode::InvalidArgument,
         "{} has one scale; use PerChannelSymmetric or PerChannelAffine, or quantize_matrix",
         row_of(method).name);
  }
  return quantize_matrix(matrix, bits, method, context);
}

std::pair<QuantizedVector, MatrixParams> quantize_vector(const TensorData& vector, int bits,
                                                         QuantizationMethod method,
                                                         const Context& context) {
  check_rank(vector, 1);
  check_is_float(vector, "quantize");
  if (row_of(method).per_column) {
    fail(ErrorCode::InvalidArgument, "{} needs a matrix; use Symmetric or Affine for a vector",
         row_of(method).name);
  }
  const TensorMeta& meta = vector.meta();
  const TensorData row = vector.view(TensorMeta::from_shape_and_strides(
      {1, meta.numel()}, {0, meta.strides()[0]}, meta.storage_offset(), meta.dtype()));
  auto [matrix, params] = quantize_matrix(row, bits, method, context);
  const TensorData& cells = matrix.data().cells();
  return {
      QuantizedVector(QuantizedData2D(cells.view(cells.meta())), meta.numel(), params.data_type),
      std::move(params)};
}

TensorData as_tensor(const QuantizedMatrix& matrix, const MatrixParams& params) {
  return joined(matrix.data(), matrix.data_type(), matrix.shape(), params);
}

TensorData as_tensor(const QuantizedVector& vector, const MatrixParams& params) {
  return joined(vector.data(), vector.data_type(), {vector.length()}, params);
}

TensorData dequantize_matrix(const QuantizedMatrix& matrix, const MatrixParams& params,
                             const Context& context) {
  return dequantize(as_tensor(matrix, params), context);
}

TensorData dequantize_vector(const QuantizedVector& vector, const MatrixParams& params,
                             const Context& context) {
  return dequantize(as_tensor(vector, params), context);
}

TensorData fake_quantize(const TensorData& matrix, int bits, QuantizationMethod method,
                         const Context& context) {
  const auto [data, params] = quantize_matrix(matrix, bits, method, context);
  return dequantize_matrix(data, params, context).convert_dtype(matrix.dtype(), context);
}

TensorData fake_quantize_vector(const TensorData& vector, int bits, QuantizationMethod method,
                                const Context& context) {
  const auto [data, params] = quantize_vector(vector, bits, method, context);
  return dequantize_vector(data, params, context).convert_dtype(vector.dtype(), context);
}

std::ostream& operator<<(std::ostream& out, QuantizationMethod method) {
  return out << row_of(method).name;
}

std::ostream& operator<<(std::ostream& out, const MatrixParams& params) {
  return out << fmt::format(
             "MatrixParams {{ bits: {}, scale: {}, zero_point: {}, min_val: {}, max_val: {}, "
             "method: {}, data_type: {}, channel_scales: {}, channel_zero_points: {} }}",
             params.bits, params.scale, params.zero_point, params.min_val, params.max_val,
             row_of(params.method).name, dtype_name(params.data_type), params.channel_scales,
             params.channel_zero_points);
}

std::ostream& operator<<(std::ostream& out, const QuantizedData2D& data) {
  constexpr std::array kVariants = {"Int8", "Float16", "BFloat16"};
  return out << fmt::format("{} {{ shape: {}, cells: ", kVariants[std::size_t(data.variant())],
                            data.cells().shape())
             << data.cells() << " }";
}

std::ostream& operator<<(std::ostream& out, const QuantizedMatrix& matrix) {
  return out << "QuantizedMatrix { data: " << matrix.data()
             << fmt::format(", shape: {}, data_type: {} }}", matrix.shape(),
                            dtype_name(matrix.data_type()));
}

std::ostream& operator<<(std::ostream& out, const QuantizedVector& vector) {
  return out << "QuantizedVector { data: " << vector.data() << ", length: " << vector.length()
             << ", data_type: " << vector.data_type() << " }";
}

}  // namespace bitlathe
