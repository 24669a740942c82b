#include "bitlathe/quantized_matrix.h"

#include "bitlathe/quantize.h"
#include "tensor_support.h"

namespace bitlathe::testing {
namespace {

using Method = QuantizationMethod;

const TensorData kExample(Floats{1, -2.5F, 3.7F, -4.2F, 5, -6.1F}, {2, 3});
constexpr Method kIntegerMethods[] = {
    Method::Uniform, Method::PowerOfTwo, Method::Affine,           Method::Symmetric,
    Method::Int4,    Method::UInt4,      Method::PerChannelAffine, Method::PerChannelSymmetric};

Ints codes_of(const QuantizedMatrix& matrix, int shift = 0) {
  Ints codes;
  for (std::size_t row = 0; row < matrix.rows(); ++row) {
    for (std::size_t col = 0; col < matrix.cols(); ++col)
      codes.push_back(matrix.get_i8(row, col) + shift);
  }
  return codes;
}

TEST(QuantizedMatrix, Examples) {
  EXPECT_EQ(codes_of(quantize_matrix(kExample, 8, Method::Symmetric).first),
            (Ints{21, -52, 77, -87, 104, -127}));
  const auto [affine, params] = quantize_matrix(kExample, 8, Method::Affine);
  EXPECT_EQ(params.zero_point, 140);
  EXPECT_EQ(params.min_val, -6.1F);
  EXPECT_EQ(params.max_val, 5);
  EXPECT_EQ(codes_of(affine, 128), (Ints{163, 83, 225, 44, 255, 0}));
  const auto [nibbles, four] = quantize_matrix(kExample, 99, Method::Int4);
  EXPECT_EQ(codes_of(nibbles), (Ints{1, -3, 4, -5, 6, -7}));
  EXPECT_EQ(nibbles.data().len(), 4);
  EXPECT_EQ(nibbles.get_f32(1, 0), -5);
  EXPECT_EQ(four.bits, 4);

  const auto [uniform, steps] =
      quantize_vector(TensorData::from(Floats{1, 2.5F, 3.7F, 4.2F, 5, 6.1F}), 8, Method::Uniform);
  EXPECT_THAT(steps.scale, near(0.02));
  const Ints expected = {0, 75, 135, 160, 200, 255};
  for (std::size_t i = 0; i < 6; ++i) EXPECT_EQ(uniform.get_i8(i) + 128, expected[i]);

  EXPECT_EQ(quantize_matrix(kExample, 0, Method::Float16).first.get_f32(0, 2), 3.69921875F);
  EXPECT_EQ(quantize_matrix(kExample, 0, Method::BFloat16).first.get_f32(0, 2), 3.703125F);

  const auto restored = [](const Floats& values) {
    return fake_quantize_vector(TensorData::from(values), 8, Method::Symmetric).iter<double>();
  };
  const auto a = restored({1, 2, 3, 4});
  const auto b = restored({5, 6, 7, 8});
  EXPECT_THAT(a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3], near(69.99963));
}

TEST(QuantizedMatrix, EveryMethodFollowsItsFormulas) {
  for (const float shift : {0.0F, 2.0F, -2.0F}) {
    TensorData matrix = weights({9, 5});
    for (float& value : matrix.as_mut_slice<float>()) value += shift;
    for (const Method method : kIntegerMethods) {
      for (const int bits : {2, 5, 8}) {
        SCOPED_TRACE(printed(method) + " " + printed(bits) + " " + printed(shift));
        const auto [data, params] = quantize_matrix(matrix, bits, method);
        const bool per_column = !params.channel_scales.empty();
        const bool affine = method == Method::Affine || method == Method::PerChannelAffine;
        const bool symmetric = method == Method::Symmetric || method == Method::Int4 ||
                               method == Method::PerChannelSymmetric;
        const auto ranges =
            find_ranges(matrix, per_column ? Granularity::per_channel(1) : Granularity());
        const Ints codes = codes_of(data, !symmetric && params.bits == 8 ? 128 : 0);
        const Floats values = dequantize_matrix(data, params).to_vec<float>();
        const double top = (1 << (params.bits - (symmetric ? 1 : 0))) - 1;
        for (std::size_t i = 0; i < codes.size(); ++i) {
          const auto [lo, hi] = ranges[per_column ? i % 5 : 0];
          double s = (symmetric ? std::max(-lo, hi) : hi - lo) / top;
          if (method == Method::PowerOfTwo) s = std::exp2(std::ceil(std::log2(s)));
          const double zero_at = symmetric ? 0 : affine ? std::round(-lo / s) : -lo / s;
          const double x = matrix.as_slice<float>()[i];
          ASSERT_THAT(per_column ? params.channel_scales[i % 5] : params.scale, near(s));
          ASSERT_EQ(codes[i], std::clamp(std::round(x / s + zero_at), symmetric ? -top : 0, top));
          ASSERT_NEAR(values[i], (codes[i] - zero_at) * s, 1e-6);
        }
      }
    }
  }
}

TEST(QuantizedMatrix, ConstantAndEmptyDataRoundTrip) {
  for (const Method method : kIntegerMethods) {
    for (const double value : {0.0, 3.7, -3.7, 1e20}) {
      const TensorData constant = TensorData::full({2, 3}, value);
      const TensorData restored = fake_quantize(constant, 8, method);
      EXPECT_EQ(restored.dtype(), F64);
      restored.assert_approx_eq(constant, Tolerance::relative(1e-7));
    }
    for (const Shape& shape : {Shape{0, 3}, Shape{3, 0}}) {
      const auto [data, params] = quantize_matrix(TensorData::zeros(shape), 8, method);
      EXPECT_TRUE(data.data().is_empty());
      EXPECT_EQ(dequantize_matrix(data, params).shape(), shape);
    }
  }
}

TEST(QuantizedMatrix, FloatMethodsJustCast) {
  const auto [data, params] =
      quantize_vector(TensorData::from(Floats{NAN, -2, 1e6F, -INFINITY}), 8, Method::Float16);
  EXPECT_EQ(params, (MatrixParams{16, 1, 0, -2, 1e6F, Method::Float16, F16}));
  EXPECT_EQ(printed(dequantize_vector(data, params)), "[NaN, -2.0, inf, -inf]");
  EXPECT_EQ(data.data().variant(), QuantizedData2D::Variant::Float16);
  EXPECT_FAILS(data.get_i8(0), TypeMismatch);
}

TEST(QuantizedMatrix, CopiesAreDeepAndPrintTheirFields) {
  const QuantizedMatrix matrix = quantize_matrix(kExample, 8, Method::UInt4).first;
  QuantizedData2D copy(TensorData::zeros<float16>({1, 1}));
  copy = matrix.data();
  EXPECT_EQ(copy, matrix.data());
  EXPECT_NE(copy.cells().as_bytes().data(), matrix.data().cells().as_bytes().data());
  EXPECT_EQ(
      printed(matrix),
      "QuantizedMatrix { data: Int8 { shape: [2, 2], cells: [90, 13, -13, 0] }, shape: [2, 3], "
      "data_type: uint4 }");
}

TEST(QuantizedMatrix, RefusesWhatDoesNotFit) {
  EXPECT_FAILS(quantize_matrix(kExample, 1, Method::Uniform), InvalidArgument, "2 to 8");
  EXPECT_FAILS(quantize_matrix(kExample, 9, Method::Symmetric), InvalidArgument, "2 to 8");
  EXPECT_FAILS(quantize_matrix(TensorData({1.0F, NAN}, {1, 2}), 8, Method::Int4), NonFinite);
  EXPECT_FAILS(quantize_matrix(weights({3}), 8, Method::Int4), ShapeMismatch);
  EXPECT_FAILS(quantize_vector(weights({3}), 8, Method::PerChannelAffine), InvalidArgument);
  EXPECT_FAILS(quantize_matrix_per_channel(kExample, 8, Method::Affine), InvalidArgument);
  const auto [data, params] = quantize_matrix_per_channel(kExample, 8, Method::PerChannelAffine);
  EXPECT_FAILS(data.get_i8(0, 3), IndexOutOfBounds);
  EXPECT_FAILS(dequantize_matrix(quantize_matrix(kExample, 8, Method::Int4).first, params),
               TypeMismatch);
  EXPECT_FAILS(QuantizedMatrix(data.data(), 2, 3, QInt4), ShapeMismatch);
}

}  // namespace
}  // namespace bitlathe::testing
