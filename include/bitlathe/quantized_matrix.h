// Matrices and vectors whose codes and parameters travel apart, as in scirs2-linalg. as_tensor()
// joins the two, for everything else in the library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <utility>
#include <vector>

#include "bitlathe/context.h"
#include "bitlathe/tensor_data.h"

namespace bitlathe {

/// For values x in [lo, hi] with the largest magnitude m, and b bits, L = 2^b - 1:
///
///     method           scale s                       code q              value
///     Uniform, UInt4   (hi - lo) / L                 round((x - lo) / s) lo + q * s
///     PowerOfTwo       that, up to a power of two    the same            the same
///     Affine           (hi - lo) / L                 round(x / s + z)    (q - z) * s
///     Symmetric, Int4  m / (2^(b-1) - 1)             round(x / s)        q * s
///
/// Ties round away from zero. Affine has z = round(-lo / s), which lies outside the codes if the
/// data is all on one side of 0; as_tensor then gives the nearest code as the zero point, and the
/// rest as an offset. For a constant c other than 0 it takes s = |c|. The 4-bit methods store two
/// codes in a byte, and the others one. The per-channel methods work on columns.
enum class QuantizationMethod : std::uint8_t {
  Uniform,
  PowerOfTwo,
  Affine,
  Symmetric,
  Int4,
  UInt4,
  Float16,
  BFloat16,
  PerChannelSymmetric,
  PerChannelAffine,
};

struct MatrixParams {
  int bits = 8;
  /// 1 and 0 for the per-channel methods.
  float scale = 1;
  std::int64_t zero_point = 0;
  /// The finite extremes of the whole input.
  float min_val = 0;
  float max_val = 0;
  QuantizationMethod method = QuantizationMethod::Symmetric;
  /// QInt8, QInt4, QUInt4, F16 or BF16.
  DType data_type = DType::QInt8;
  /// Empty unless the method has them.
  std::vector<float> channel_scales = {};
  std::vector<std::int64_t> channel_zero_points = {};

  bool operator==(const MatrixParams&) const = default;
};

/// A 2-D array of stored cells.
class QuantizedData2D {
 public:
  enum class Variant : std::uint8_t { Int8, Float16, BFloat16 };

  /// `cells` is a matrix of I8, F16 or BF16.
  explicit QuantizedData2D(TensorData cells);

  [[nodiscard]] Variant variant() const noexcept;
  [[nodiscard]] const TensorData& cells() const noexcept { return cells_; }
  /// A cell holds two 4-bit codes.
  [[nodiscard]] std::size_t len() const noexcept { return cells_.num_elements(); }
  [[nodiscard]] bool is_empty() const noexcept { return len() == 0; }

  bool operator==(const QuantizedData2D&) const = default;

 private:
  TensorData cells_;
};

class QuantizedMatrix {
 public:
  /// `data` must be the cells of a matrix of that size and type.
  QuantizedMatrix(QuantizedData2D data, std::size_t rows, std::size_t cols, DType data_type);

  [[nodiscard]] const QuantizedData2D& data() const noexcept { return data_; }
  [[nodiscard]] Shape shape() const { return {rows(), cols_}; }
  [[nodiscard]] std::size_t rows() const noexcept { return data_.cells().shape()[0]; }
  [[nodiscard]] std::size_t cols() const noexcept { return cols_; }
  [[nodiscard]] DType data_type() const noexcept { return data_type_; }

  /// The stored code, which for unsigned 8-bit codes is 128 less. TypeMismatch on float storage.
  [[nodiscard]] std::int8_t get_i8(std::size_t row, std::size_t col) const;
  /// The stored code or float, unscaled.
  [[nodiscard]] float get_f32(std::size_t row, std::size_t col) const;

  bool operator==(const QuantizedMatrix&) const = default;

 private:
  QuantizedData2D data_;
  std::size_t cols_;
  DType data_type_;
};

/// Stored as a matrix of one row.
class QuantizedVector {
 public:
  QuantizedVector(QuantizedData2D data, std::size_t length, DType data_type)
      : row_(std::move(data), 1, length, data_type) {}

  [[nodiscard]] const QuantizedData2D& data() const noexcept { return row_.data(); }
  [[nodiscard]] std::size_t length() const noexcept { return row_.cols(); }
  [[nodiscard]] DType data_type() const noexcept { return row_.data_type(); }
  [[nodiscard]] std::int8_t get_i8(std::size_t index) const { return row_.get_i8(0, index); }
  [[nodiscard]] float get_f32(std::size_t index) const { return row_.get_f32(0, index); }

  bool operator==(const QuantizedVector&) const = default;

 private:
  QuantizedMatrix row_;
};

/// Integer methods need finite values and, but for the 4-bit ones, 2 to 8 `bits`.
std::pair<QuantizedMatrix, MatrixParams> quantize_matrix(
    const TensorData& matrix, int bits, QuantizationMethod method,
    const Context& context = Context::shared());
/// The same, for the per-channel methods alone.
std::pair<QuantizedMatrix, MatrixParams> quantize_matrix_per_channel(
    const TensorData& matrix, int bits, QuantizationMethod method,
    const Context& context = Context::shared());
std::pair<QuantizedVector, MatrixParams> quantize_vector(
    const TensorData& vector, int bits, QuantizationMethod method,
    const Context& context = Context::shared());

/// A view of the same codes that carries the parameters.
TensorData as_tensor(const QuantizedMatrix& matrix, const MatrixParams& params);
TensorData as_tensor(const QuantizedVector& vector, const MatrixParams& params);

TensorData dequantize_matrix(const QuantizedMatrix& matrix, const MatrixParams& params,
                             const Context& context = Context::shared());
TensorData dequantize_vector(const QuantizedVector& vector, const MatrixParams& params,
                             const Context& context = Context::shared());

/// Quantizes and dequantizes, keeping the shape and the float type.
TensorData fake_quantize(const TensorData& matrix, int bits, QuantizationMethod method,
                         const Context& context = Context::shared());
TensorData fake_quantize_vector(const TensorData& vector, int bits, QuantizationMethod method,
                                const Context& context = Context::shared());

std::ostream& operator<<(std::ostream& out, QuantizationMethod method);
std::ostream& operator<<(std::ostream& out, const MatrixParams& params);
std::ostream& operator<<(std::ostream& out, const QuantizedData2D& data);
std::ostream& operator<<(std::ostream& out, const QuantizedMatrix& matrix);
std::ostream& operator<<(std::ostream& out, const QuantizedVector& vector);

}  // namespace bitlathe
