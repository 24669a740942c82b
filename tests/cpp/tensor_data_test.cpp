#include "bitlathe/tensor_data.h"

#include <cfloat>
#include <set>

#include "bitlathe/format.h"
#include "bitlathe/quantize.h"
#include "tensor_support.h"

namespace bitlathe::testing {
namespace {

using ::testing::ElementsAre;
using Data = TensorData;

template <class E>
Data list(std::vector<E> values) {
  const Shape shape = {values.size()};
  return {std::move(values), shape};
}

TEST(TensorData, Construction) {
  EXPECT_EQ(Data({1.5F}, {}).num_elements(), 1);
  EXPECT_FAILS(Data({1, 2, 3}, {2, 2}), ShapeMismatch, "needs 4");
  EXPECT_EQ(Data::zeros<int>({1, 2}), Data({0, 0}, {1, 2}));
  EXPECT_EQ(Data::ones<float16>({2}).iter<float>(), (Floats{1, 1}));
  EXPECT_EQ(Data::full({2}, true), Data({true, true}, {2}));
  EXPECT_FAILS(Data::zeros({1ULL << 32, 1ULL << 32}), ElementCountOverflow);
  EXPECT_FAILS(Data::zeros({1ULL << 60}), LimitExceeded);
}

TEST(TensorData, ShapeFollowsNesting) {
  const float deep[1][2][1][1][3] = {{{{{1, 2, 3}}}, {{{4, 5, 6}}}}};
  EXPECT_EQ(Data::from(deep), Data(Floats{1, 2, 3, 4, 5, 6}, {1, 2, 1, 1, 3}));
  EXPECT_EQ(Data::from(std::array<std::size_t, 2>{7, 8}), list<std::int64_t>({7, 8}));
  EXPECT_EQ(Data::from(std::vector<std::vector<bool>>{{true}, {false}}),
            Data({true, false}, {2, 1}));
  EXPECT_EQ(Data::from(std::vector<Floats>()).shape(), (Shape{0, 0}));
  EXPECT_FAILS(Data::from(std::vector<Ints>{{1, 2}, {3}}), ShapeMismatch);
}

TEST(TensorData, Bytes) {
  const std::vector<std::byte> bytes = {std::byte{1}, std::byte{2}};
  EXPECT_EQ(Data::from_bytes(bytes, {1}, U16).iter<int>(), Ints{0x201});
  EXPECT_EQ(Data::from_bytes(bytes, {2}, U8).into_bytes(), bytes);
  EXPECT_FAILS(Data::from_bytes(bytes, {1}, U8), ShapeMismatch);
  EXPECT_FAILS(Data::from_bytes(bytes, {1}, F32), ShapeMismatch);
  EXPECT_FAILS(Data::from_bytes(bytes, {(1ULL << 63) + 1}, U16), ShapeMismatch);
  EXPECT_FAILS(Data::from_bytes(bytes, {2}, Bool), CastError, "byte 1");
  EXPECT_FAILS(Data::from_bytes(bytes, {2}, QInt8), MissingQuantizationParams);
}

TEST(TensorData, TypedAccess) {
  Data data({1, 2, 3, 4}, {2, 2});
  data.as_mut_slice<int>()[0] = 9;
  EXPECT_THAT(data.as_slice<int>(), ElementsAre(9, 2, 3, 4));
  EXPECT_EQ(transposed(data).to_vec<int>(), (Ints{9, 3, 2, 4}));
  EXPECT_EQ(Data(data).into_vec<int>(), (Ints{9, 2, 3, 4}));
  EXPECT_FAILS(data.as_slice<unsigned>(), TypeMismatch);
  EXPECT_FAILS(data.to_vec<float>(), TypeMismatch);
  EXPECT_FAILS(transposed(data).as_slice<int>(), CastError, "contiguous");
  EXPECT_FAILS(Data::borrow(data.as_bytes().subspan(1), TensorMeta::scalar(I32)).as_slice<int>(),
               CastError, "aligned");
  EXPECT_FAILS(quantize(weights({2}), {}).as_slice<std::int8_t>(), TypeMismatch);
}

TEST(TensorData, BorrowsWithoutCopyingAndCopiesDeeply) {
  Floats memory = {1, 2, 3, 4};
  Data view = Data::borrow(memory, {2, 2});
  const Data copy = view;
  Data assigned;
  assigned = view;
  Data column = Data::borrow_mut(std::as_writable_bytes(std::span(memory)),
                                 TensorMeta::from_shape_and_strides({2}, {2}, 1, F32));
  column.assign(list<int>({7, 8}));
  EXPECT_EQ(view.to_vec<float>(), (Floats{1, 7, 3, 8}));
  EXPECT_EQ(copy.to_vec<float>(), (Floats{1, 2, 3, 4}));
  EXPECT_EQ(assigned, copy);
  EXPECT_FAILS(view.as_mut_slice<float>(), InvalidArgument, "read-only");
  EXPECT_FAILS(view.view(view.meta().with_storage_offset(1)), ShapeMismatch, "needs 20 bytes");
  EXPECT_FAILS(view.view(TensorMeta::from_shape_and_strides({2}, {2}, 0, Fp4E2M1)), Unsupported);

  const Data on_gpu = view.view(TensorMeta::from_shape({4}, F32, Device::Cuda));
  EXPECT_FAILS(quantize(on_gpu, {}), Unsupported, "CUDA");
  EXPECT_FAILS(on_gpu.to_vec<float>(), Unsupported, "CUDA");
}

TEST(TensorData, Conversion) {
  EXPECT_EQ(list<float>({-1.9F, -0.9F, 127.9F, -128.9F}).iter<std::int8_t>(),
            (std::vector<std::int8_t>{-1, 0, 127, -128}));
  EXPECT_EQ(list<double>({-0.5, -0x1p63}).iter<std::int64_t>()[1], INT64_MIN);
  EXPECT_EQ(list<std::int64_t>({INT64_MAX}).iter<std::uint64_t>()[0], INT64_MAX);
  EXPECT_FAILS(list<float>({0, 128}).convert<std::int8_t>(), OutOfRange, "element 1");
  EXPECT_FAILS(list<double>({0x1p63}).convert<std::int64_t>(), OutOfRange);
  EXPECT_FAILS(list<double>({-1}).convert<std::uint64_t>(), OutOfRange);
  EXPECT_FAILS(list<int>({-1}).convert<unsigned>(), OutOfRange);
  EXPECT_FAILS(list<float>({NAN}).convert<int>(), NonFinite);
  EXPECT_FAILS(list<float>({NAN}).convert_dtype(Fp4E2M1), NonFinite);
  EXPECT_EQ(list<double>({1e300}).iter<float>(), Floats{INFINITY});
  EXPECT_EQ(list<float>({0, -0.0F, 1e-40F, NAN}).convert<bool>().iter<int>(), (Ints{0, 0, 1, 1}));
  EXPECT_FAILS(list<float>({1}).convert_dtype(QInt8), TypeMismatch);
  const Data codes = quantize(weights({3}), {});
  EXPECT_FAILS(codes.convert<float>(), TypeMismatch);
  EXPECT_EQ(codes.convert_dtype(QInt8), codes);
}

TEST(TensorData, NarrowingRoundsOnce) {
  // Through f32 these would become ties, and go down.
  EXPECT_EQ(list<double>({1 + 0x1p-11 + 0x1p-40}).convert<float16>().iter<double>()[0],
            1 + 0x1p-10);
  EXPECT_EQ(list<double>({17 + 0x1p-40}).convert_dtype(Fp8E4M3).iter<int>()[0], 18);
  const std::int64_t above_a_tie = (1LL << 60) + (1LL << 52) + 1;
  EXPECT_EQ(list<std::int64_t>({above_a_tie}).convert<bfloat16>().iter<double>()[0], 0x1.02p60);
}

TEST(TensorData, SmallFloatsConvertAlikeOnEveryTarget) {
  std::vector<std::uint32_t> patterns;
  for (std::uint64_t bits = 0; bits < 1ULL << 32; bits += 1 << 18) {
    patterns.insert(patterns.end(),
                    {std::uint32_t(bits), std::uint32_t(bits + 1), std::uint32_t(bits - 1)});
  }
  const Data values = list(patterns).view(TensorMeta::from_shape({patterns.size() - 1}, F32));
  for (const DType dtype : {Fp8E4M3, Fp8E5M2}) {
    const Data narrow = values.convert_dtype(dtype);
    const Data wide = narrow.convert<float>();
    on_every_target([&] {
      EXPECT_TRUE(values.convert_dtype(dtype) == narrow);
      narrow.convert<float>().assert_approx_eq(wide, Tolerance::absolute(0));
    });
  }
}

TEST(TensorData, Random) {
  std::minstd_rand engine(1);
  const auto mean = [](const Data& data) {
    return measure_error(data, Data::zeros(data.shape())).l1_loss() / double(data.num_elements());
  };
  const Shape many = {8000};
  Data::random<bfloat16>(many, {}, engine).assert_within_range(0, 1);
  Data::random<float16>(many, Distribution::uniform(1000, 1001), engine)
      .assert_within_range(1000, 1001);
  EXPECT_NEAR(mean(Data::random(many, {}, engine)), 0.5, 0.02);
  EXPECT_NEAR(mean(Data::random<bool>(many, {}, engine)), 0.5, 0.02);
  EXPECT_NEAR(mean(Data::random<std::int64_t>(many, {}, engine)), 0x1p62, 0x1p58);
  EXPECT_NEAR(mean(Data::random<int>(many, Distribution::bernoulli(0.2), engine)), 0.2, 0.02);
  EXPECT_NEAR(measure_error(Data::random<double>(many, Distribution::normal(5, 2), engine),
                            Data::full(many, 5.0F))
                  .rmse(),
              2, 0.06);
  const Ints draws =
      Data::random<std::int8_t>({99}, Distribution::uniform(-2.9, 1.9), engine).iter<int>();
  EXPECT_THAT(std::set(draws.begin(), draws.end()), ElementsAre(-2, -1, 0));
  for (const Distribution& bad :
       {Distribution::bernoulli(1.5), Distribution::bernoulli(NAN), Distribution::uniform(1.1, 1.9),
        Distribution::uniform(0, 300), Distribution::normal(0, -1)}) {
    EXPECT_FAILS(Data::random<std::uint8_t>({0}, bad, engine), InvalidArgument) << bad;
  }
}

TEST(TensorData, Quantization) {
  const Data codes = list<float>({-1.8F, -1, 0, 0.5F}).with_quantization({});
  EXPECT_EQ(codes.iter<int>(), (Ints{-127, -71, 0, 35}));
  EXPECT_THAT(codes.dequantize().iter<double>(),
              ElementsAre(near(-1.8), near(-1.0062993), 0, near(0.496063)));
  EXPECT_EQ(codes, Data::quantized(Ints{-127, -71, 0, 35}, {4}, QInt8, {{1.8F / 127}}));
  EXPECT_NE(codes, Data::quantized(Ints{-127, -71, 0, 35}, {4}, QInt8, {{1}}));
  Ints levels(4096);
  for (std::size_t i = 0; i < levels.size(); ++i) levels[i] = int(i * 7 % 16) - 8;
  EXPECT_EQ(list(levels).convert<float>().with_quantization({Q4_0}).iter<int>(), levels);
  EXPECT_FAILS(list<float>({1}).dequantize(), TypeMismatch);
  EXPECT_FAILS(Data::quantized(Ints{8}, {1}, QInt4, {{1}}), OutOfRange);
  EXPECT_FAILS(Data::quantized(Ints{1}, {1}, QInt8, {{NAN}}), InvalidQuantizationScale);
}

TEST(TensorData, AssertEq) {
  list<float>({1, NAN}).assert_eq(list<float>({1, NAN}), true);
  list<int>({1, 2}).assert_eq(list<float>({1, 2}), false);
  EXPECT_FAILS(list<int>({1}).assert_eq(list<float>({1}), true), AssertionFailed, "dtypes");
  EXPECT_FAILS(list<int>({1}).assert_eq(Data({1}, {}), false), AssertionFailed, "shapes");
  EXPECT_FAILS(list<int>({1}).assert_eq(list<float>({NAN}), false), AssertionFailed);
  EXPECT_FAILS(list<float>({0}).assert_eq(list<float>({-0.0F}), false), AssertionFailed,
               "0.0 != -0.0");
  EXPECT_FAILS(Data::ones({8}).assert_eq(Data::zeros({8}), true), AssertionFailed,
               "position 4: 1.0 != 0.0\n  and 3 more");
  const auto codes = [](DType dtype, float scale) {
    return Data::quantized(Ints{1}, {1}, dtype, {{scale}});
  };
  codes(QInt8, 1).assert_eq(codes(QInt8, 1), true);
  EXPECT_FAILS(codes(QInt8, 1).assert_eq(codes(QInt8, 2), false), AssertionFailed, "scales");
  EXPECT_FAILS(codes(QInt8, 1).assert_eq(codes(QInt4, 1), false), AssertionFailed, "schemes");
  EXPECT_FAILS(list<float>({1}).assert_eq(codes(QInt8, 1), false), AssertionFailed);
}

TEST(TensorData, AssertApproxEq) {
  const Data three = list<float>({3});
  three.assert_approx_eq(list<float>({3.03F}), Tolerance::absolute(0.03));
  EXPECT_FAILS(three.assert_approx_eq(list<float>({3.031F}), Tolerance::absolute(0.01)),
               AssertionFailed);
  three.assert_approx_eq(list<double>({3.5}), Tolerance::relative(0.08));
  three.assert_approx_eq<float16>(list<float>({3.2F}));
  three.assert_approx_eq(three.with_quantization({}));
  list<float>({NAN, INFINITY}).assert_approx_eq(list<float>({NAN, INFINITY}));
  EXPECT_FAILS(list<float>({FLT_MAX}).assert_approx_eq(list<float>({FLT_MAX * 0.8F}),
                                                       Tolerance::relative(0.15)),
               AssertionFailed);
  EXPECT_THAT(Tolerance::default_for(F32).rel(), near(7.629395e-6));
  EXPECT_THAT(Tolerance::default_for(F32).abs(), near(1.880791e-37));
  EXPECT_FAILS(Tolerance::relative(1.1), InvalidArgument);
  EXPECT_FAILS(Tolerance::rel_abs(0.1, -1), InvalidArgument);
}

TEST(TensorData, AssertWithinRange) {
  const Data large = list<std::int64_t>({INT64_MAX - 1});
  large.assert_within_range(0, INT64_MAX);
  large.assert_within_range_inclusive(0, INT64_MAX - 1);
  EXPECT_FAILS(large.assert_within_range(0, INT64_MAX - 1), AssertionFailed);
  EXPECT_FAILS(list<float>({NAN}).assert_within_range_inclusive(-INFINITY, INFINITY),
               AssertionFailed);
}

TEST(TensorData, Display) {
  EXPECT_EQ(printed(Data({1.0F, 0.1F, NAN, INFINITY}, {2, 2})), "[1.0, 0.1, NaN, inf]");
  EXPECT_EQ(printed(list<float>({1e-5F, 1e-4F, -1.5e16F, 1e15F, -0.0F})),
            "[1e-5, 0.0001, -1.5e16, 1000000000000000.0, -0.0]");
  EXPECT_EQ(printed(list<double>({1e16, 0.1 + 0.2})), "[1e16, 0.30000000000000004]");
  EXPECT_EQ(printed(list<float>({3.7F}).convert<float16>()), "[3.7]");
  EXPECT_EQ(printed(Data({true, false}, {2})), "[true, false]");
  EXPECT_EQ(printed(Data()), "[]");
  EXPECT_EQ(std::format("{}", quantize(list<float>({-1, 2}), {QUInt4})), "[0, 15] uint4");
  EXPECT_EQ(std::format("{:>6}", QInt4), "  int4");
  EXPECT_THAT(list<int>({5}).debug_string(),
              ::testing::HasSubstr("dtype: i32, device: cpu }, elements: [5]"));
}

}  // namespace
}  // namespace bitlathe::testing
