#include "bitlathe/products.h"

#include <atomic>
#include <thread>

#include "bitlathe/layers.h"
#include "bitlathe/quantize.h"
#include "tensor_support.h"

namespace bitlathe::testing {
namespace {

using enum WeightLayout;

Floats values_of(const TensorData& tensor) { return dequantize(tensor).to_vec<float>(); }

TensorData as(const TensorData& tensor, const std::string& scheme) {
  return scheme == "f32" ? tensor : quantize(tensor, Scheme::parse(scheme));
}

/// Holds `result` to the plain product of [rows][inputs] and [inputs][outputs], within float
/// rounding of the magnitudes that were summed.
void expect_product(const TensorData& result, const Floats& left, const Floats& right,
                    std::size_t inputs) {
  const std::size_t outputs = right.size() / inputs;
  const Floats found = result.to_vec<float>();
  ASSERT_EQ(found.size(), left.size() / inputs * outputs);
  for (std::size_t i = 0; i < found.size(); ++i) {
    const float* a = &left[i / outputs * inputs];
    const float* b = &right[i % outputs];
    double sum = 0;
    double magnitude = 0;
    for (std::size_t k = 0; k < inputs; ++k) {
      const double term = double{a[k]} * b[k * outputs];
      sum += term;
      magnitude += std::abs(term);
    }
    ASSERT_NEAR(found[i], sum, 5e-6 * magnitude + 1e-7) << "element " << i;
  }
}

TEST(Products, EveryPairingOfMethodsIsTheProductOfTheDequantized) {
  const TensorData a = weights({7, 45}, 1);
  const TensorData b = weights({45, 35}, 2);
  const TensorData v = weights({45}, 3);
  constexpr int kMethods = static_cast<int>(QuantizationMethod::PerChannelAffine) + 1;
  constexpr int kVectorMethods = kMethods - 2;
  on_every_target([&] {
    for (int pair = 0; pair < kMethods * kMethods; ++pair) {
      const auto first = static_cast<QuantizationMethod>(pair / kMethods);
      const auto second = static_cast<QuantizationMethod>(pair % kMethods);
      SCOPED_TRACE(printed(first) + " by " + printed(second));
      const int bits = pair % 3 == 0 ? 6 : 8;
      const auto [qa, pa] = quantize_matrix(a, bits, first);
      const auto [qb, pb] = quantize_matrix(b, 8, second);
      const Floats left = values_of(as_tensor(qa, pa));
      expect_product(quantized_matmul(qa, pa, qb, pb), left, values_of(as_tensor(qb, pb)), 45);
      if (pair % kMethods >= kVectorMethods) continue;
      const auto [qv, pv] = quantize_vector(v, 8, second);
      const Floats vector = values_of(as_tensor(qv, pv));
      expect_product(quantized_matvec(qa, pa, qv, pv), left, vector, 45);
      if (pair / kMethods >= kVectorMethods) continue;
      const auto [qu, pu] = quantize_vector(weights({45}, 4), bits, first);
      expect_product(TensorData({quantized_dot(qu, pu, qv, pv)}, {1}), values_of(as_tensor(qu, pu)),
                     vector, 45);
    }
  });
}

TEST(Products, TheDocumentedDot) {
  const auto [a, pa] =
      quantize_vector({{1.F, 2.F, 3.F, 4.F}, {4}}, 8, QuantizationMethod::Symmetric);
  const auto [b, pb] =
      quantize_vector({{5.F, 6.F, 7.F, 8.F}, {4}}, 8, QuantizationMethod::Symmetric);
  EXPECT_THAT(quantized_dot(a, pa, b, pb), near(69.99963));
}

TEST(Products, PackedWeightsOfEverySchemeMultiplyAndUnpack) {
  for (const std::string scheme :
       {"int8,channel", "uint8,group:32", "int4,group:32", "uint4,offset,group:48", "int3,row",
        "int6,channel:1", "int4,group:16:0", "int8,group:5", "f16", "bf16", "fp8_e4m3,channel",
        "nf4", "nvfp4", "q4_0"}) {
    for (const WeightLayout layout : {InputsByOutputs, OutputsByInputs}) {
      SCOPED_TRACE(scheme + (layout == InputsByOutputs ? "" : " transposed"));
      const TensorData matrix = as(weights({37, 288}), scheme);
      const PackedWeights packed(matrix, layout);
      EXPECT_EQ(packed.unpack(), matrix);
      const TensorData restored = dequantize(matrix);
      const Floats right = values_of(layout == InputsByOutputs ? restored : transposed(restored));
      std::size_t rows = 0;
      for (const char* left_scheme :
           {"f32", "bf16", "int8,row", "uint8,group:96", "int4,channel"}) {
        const TensorData left = as(weights({++rows, packed.inputs()}, 5), left_scheme);
        on_every_target([&] {
          expect_product(quantized_matmul(left, packed), values_of(left), right, packed.inputs());
        });
      }
    }
  }
}

TEST(Products, ExtremeCodesNeitherSaturateNorOverflow) {
  constexpr std::size_t kInputs = 140'003;
  struct Operand {
    DType dtype;
    int code;
    int zero_point;
  };
  const std::vector<Operand> operands = {
      {QInt8, 127, 0}, {QInt8, -128, 127}, {QUInt8, 255, 0}, {QUInt7, 127, 0}, {QUInt4, 15, 0}};
  const auto filled = [](const Operand& it, const Shape& shape) {
    return TensorData::quantized(TensorData::full<std::int16_t>(shape, std::int16_t(it.code)),
                                 it.dtype, QuantizationParams::per_tensor(1, it.zero_point));
  };
  for (const Operand& right : operands) {
    const TensorData vector = filled(right, {kInputs});
    const PackedWeights packed(filled(right, {1, kInputs}), OutputsByInputs);
    for (const Operand& left : operands) {
      const TensorData row = filled(left, {kInputs});
      const double exact =
          1.0 * kInputs * (left.code - left.zero_point) * (right.code - right.zero_point);
      EXPECT_THAT(quantized_dot(row, vector), near(exact));
      on_every_target(
          [&] { EXPECT_THAT(quantized_matmul(row, packed).to_vec<float>()[0], near(exact)); });
    }
  }
}

TEST(Products, SumsStayExactWhereActivationsPickTheWeightsOfOneSign) {
  constexpr std::size_t kInputs = 1000;
  for (const float spread : {8.F, 30.F, 100.F}) {
    const TensorData matrix =
        quantize(weights({16, kInputs}, 6, spread), QInt8, QuantizationParams::per_tensor(1));
    const Floats codes = values_of(matrix);
    const PackedWeights packed(matrix, OutputsByInputs);
    for (const auto& [dtype, top] : {std::pair(QUInt7, 127), std::pair(QUInt8, 255)}) {
      Ints picks;
      for (const float sign : {1.F, -1.F}) {
        for (const float code : codes) picks.push_back(code * sign > 0 ? top : 0);
      }
      const TensorData left =
          TensorData::quantized(picks, {32, kInputs}, dtype, QuantizationParams::per_tensor(1));
      const TensorData right = dequantize(matrix);
      on_every_target([&] {
        expect_product(quantized_matmul(left, packed), values_of(left),
                       values_of(transposed(right)), kInputs);
      });
    }
  }
}

TEST(Products, ResultsDoNotDependOnWhoseThreadsRunThem) {
  const TensorData left = weights({3, 70, 520});
  const PackedWeights packed(as(weights({520, 200}, 2), "int8,channel:1"), InputsByOutputs);
  std::atomic<bool> stop = false;
  const Context one({.threads = 1});
  const Context lent({.should_stop = [&] { return stop.load(); },
                      .run_on_threads =
                          [](int, const std::function<void()>& work) {
                            const std::jthread other(work);
                            work();
                          }});
  for (const Activations activations : {Activations::Exact, Activations::Int7}) {
    const TensorData expected = quantized_matmul(left, packed, activations, one);
    EXPECT_EQ(expected.shape(), (Shape{3, 70, 200}));
    EXPECT_EQ(quantized_matmul(left, packed, activations), expected);
    stop = true;
    EXPECT_FAILS(quantized_matmul(left, packed, activations, lent), Cancelled);
    stop = false;
    EXPECT_EQ(quantized_matmul(left, packed, activations, lent), expected);
  }
}

TEST(Products, EmptyOperandsWorkAndWrongOnesAreNamed) {
  const TensorData matrix = as(weights({4, 3}), "int8");
  EXPECT_EQ(quantized_matmul(TensorData::zeros({0, 4}), matrix).shape(), (Shape{0, 3}));
  EXPECT_EQ(quantized_matmul(TensorData::zeros({2, 0}), TensorData::zeros({0, 3})),
            TensorData::zeros({2, 3}));
  EXPECT_EQ(quantized_dot(TensorData(), TensorData()), 0);
  EXPECT_FAILS(quantized_matmul(matrix, matrix), ShapeMismatch, "must be 4");
  EXPECT_FAILS(quantized_matvec(matrix, weights({4})), ShapeMismatch, "must be 3");
  EXPECT_FAILS(quantized_dot(weights({4}), weights({5})), ShapeMismatch, "4 and 5");
  EXPECT_FAILS(quantized_matmul(TensorData::zeros<int>({2, 4}), matrix), TypeMismatch);
}

/// Rows that activations of `levels` steps hold exactly, each with its own range.
TensorData rows_on_a_grid(std::size_t rows, std::size_t inputs, int lowest, int highest) {
  std::mt19937 random(7);
  Floats values;
  for (std::size_t row = 0; row < rows; ++row) {
    const float step = std::ldexp(1.F, -static_cast<int>(row % 5));
    for (std::size_t i = 0; i < inputs; ++i) {
      const int code = std::uniform_int_distribution(lowest, highest)(random);
      values.push_back(step * static_cast<float>(i % 32 == 0   ? lowest
                                                 : i % 32 == 1 ? highest
                                                               : code));
    }
  }
  return {values, {rows, inputs}};
}

TEST(Layers, LinearQuantizesEachRowByItsOwnRange) {
  struct Case {
    const char* scheme;
    Activations activations;
    int lowest;
    int highest;
  };
  for (const Case& it : {Case{"int8,channel", Activations::Int7, -27, 100},
                         Case{"int8,channel", Activations::Int8, 5, 260},
                         Case{"uint8,group:32", Activations::Int7, 0, 127},
                         Case{"int4,group:32", Activations::Int7, -127, 60},
                         Case{"uint4,offset,channel", Activations::Int8, -3, 127}}) {
    SCOPED_TRACE(it.scheme);
    const QuantizedLinear layer(weights({50, 133}), {}, {Scheme::parse(it.scheme), it.activations});
    const TensorData weight = dequantize(layer.weight());
    const TensorData input = rows_on_a_grid(17, 133, it.lowest, it.highest);
    on_every_target([&] {
      expect_product(layer.forward(input), values_of(input), values_of(transposed(weight)), 133);
    });
  }
}

TEST(Layers, ConstantRowsAreExactAndBrokenRowsGiveNaN) {
  const QuantizedLinear layer(TensorData::from(std::vector<Floats>{{127, -27}}), {{{0.5F}, {1}}});
  const Floats result =
      layer.forward({Floats{3, 3, 0, 0, NAN, 1, 1, INFINITY, 1e-42F, 0}, {5, 2}}).to_vec<float>();
  EXPECT_THAT(result,
              ::testing::ElementsAre(300.5F, 0.5F, ::testing::IsNan(), ::testing::IsNan(), 0.5F));
  EXPECT_FAILS(layer.forward(weights({3})), ShapeMismatch, "must be 2");
  EXPECT_FAILS(QuantizedLinear(weights({3, 2}), weights({2})), ShapeMismatch, "bias of shape [3]");
}

TEST(Layers, ConvolutionIsALinearLayerOnEachPatch) {
  const ConvGeometry geometry = {
      .stride = {2, 1}, .padding = {1, 2}, .dilation = {1, 2}, .groups = 2};
  const TensorData weight = weights({10, 3, 3, 2});
  const Floats bias = weight_like(10, 2);
  const Floats image = weight_like(6 * 7 * 5, 3, 1);
  const QuantizedConv2d layer(weight, TensorData(bias, {10}), geometry);
  EXPECT_EQ(layer.weight(), as(weight, "int8,channel"));
  const QuantizedLinear linear({weight.to_vec<float>(), {10, 18}}, TensorData(bias, {10}));

  Floats expected;
  for (int output = 0; output < 10; ++output) {
    for (int pixel = 0; pixel < 4 * 7; ++pixel) {
      Floats patch;
      for (int i = 0; i < 18; ++i) {
        const int y = pixel / 7 * 2 - 1 + i % 6 / 2;
        const int x = pixel % 7 - 2 + i % 2 * 2;
        const bool inside = y >= 0 && y < 7 && x >= 0 && x < 5;
        patch.push_back(inside ? image[((output / 5 * 3 + i / 6) * 7 + y) * 5 + x] : 0);
      }
      expected.push_back(linear.forward({patch, {18}}).to_vec<float>()[output]);
    }
  }
  on_every_target([&] {
    layer.forward({image, {6, 7, 5}})
        .assert_approx_eq({expected, {10, 4, 7}}, Tolerance::absolute(1e-5));
  });
  EXPECT_FAILS(layer.forward(weights({1, 5, 7, 5})), ShapeMismatch, "[batch, 6, height, width]");
  EXPECT_FAILS(QuantizedConv2d(weight).forward(weights({3, 2, 2})), ShapeMismatch, "smaller");
  EXPECT_FAILS(QuantizedConv2d(weight, {}, {.groups = 3}), ShapeMismatch, "3 groups");
  EXPECT_FAILS(QuantizedConv2d(weight, {}, {.stride = {0, 1}}), InvalidArgument, "at least 1");
  EXPECT_FAILS(QuantizedConv2d(as(weight, "int8,channel:1")), Unsupported, "each output");
}

}  // namespace
}  // namespace bitlathe::testing
