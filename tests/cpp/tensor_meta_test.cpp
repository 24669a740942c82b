#include "bitlathe/tensor_meta.h"

#include "tensor_support.h"

namespace bitlathe::testing {
namespace {

using Meta = TensorMeta;
using Params = QuantizationParams;
constexpr std::size_t kHuge = SIZE_MAX;

TEST(TensorMeta, StridesAndCounts) {
  EXPECT_EQ(Meta::from_shape({2, 3, 4}, F32).strides(), (Shape{12, 4, 1}));
  EXPECT_EQ(Meta::from_shape({2, kHuge, 2}, F32).strides(), (Shape{kHuge, 2, 1}));
  EXPECT_EQ(Meta::scalar(F64).numel(), 1);
  EXPECT_EQ(Meta::scalar(F64, Device::Cuda).device(), Device::Cuda);
  EXPECT_EQ(Meta::from_shape({kHuge, 2}, F32).numel(), kHuge);
  EXPECT_EQ(Meta::from_shape({kHuge, 2, 0}, F32).numel(), 0);
  EXPECT_EQ(Meta::from_shape({3, 5}, QInt4).byte_size(), 9);
  EXPECT_EQ(Meta::from_shape({1U << 31, 64}, Q8_0).byte_size(), 68ULL << 31);
}

TEST(TensorMeta, Contiguity) {
  EXPECT_TRUE(Meta::from_shape_and_strides({2, 1, 4}, {4, 99, 1}, 7, F32).is_contiguous());
  EXPECT_FALSE(Meta::from_shape_and_strides({2, 3}, {0, 1}, 0, F32).is_contiguous());
  EXPECT_TRUE(Meta::from_shape_and_strides({2, 0}, {9, 9}, 0, F32).is_contiguous());
}

TEST(TensorMeta, Indexing) {
  const Meta meta = Meta::from_shape_and_strides({2, 2}, {4, 1}, 3, F32);
  EXPECT_EQ(meta.storage_index_for({1, 1}), 8);
  EXPECT_FAILS(meta.storage_index_for({1}), IndexRankMismatch);
  EXPECT_FAILS(meta.storage_index_for({1, 5}), IndexOutOfBounds,
               "5 is out of bounds for dimension 1 of size 2");
  EXPECT_FAILS(meta.with_storage_offset(kHuge).storage_index_for({0, 1}), StorageOffsetOverflow);
  EXPECT_FAILS(Meta::from_shape({3, kHuge}, F32).storage_index_for({2, 0}), StrideOverflow);
}

TEST(TensorMeta, ParametersAreCheckedFirst) {
  const auto per_channel = [](const Floats& scales, const Ints& zero_points, int axis) {
    return Meta::quantized_per_channel_from_shape_and_strides({2, 3}, {1}, 0, QInt8, scales,
                                                              zero_points, axis);
  };
  EXPECT_FAILS(per_channel({}, {}, 9), EmptyQuantizationChannels);
  EXPECT_FAILS(per_channel({0, 1}, {0}, 9), QuantizationVectorLengthMismatch);
  for (const float scale : {0.0F, -1.0F, NAN, INFINITY}) {
    EXPECT_FAILS(per_channel({1, scale}, {0, 0}, 9), InvalidQuantizationScale);
    EXPECT_FAILS(Meta::quantized_from_shape({2}, F32, scale, 0), InvalidQuantizationScale);
  }
  EXPECT_FAILS(per_channel({1, 1}, {0, 999}, 2), InvalidQuantizationAxis);
  EXPECT_FAILS(per_channel({1, 1}, {0, 999}, 1), QuantizationChannelCountMismatch);
  EXPECT_FAILS(per_channel({1, 1}, {0, 999}, 0), RankStrideMismatch);
}

TEST(TensorMeta, Validation) {
  EXPECT_FAILS(Meta::from_shape_and_strides({2}, {}, 0, QUInt8), MissingQuantizationParams);
  EXPECT_FAILS(Meta::quantized_from_shape({2}, I8, 1, 0), UnexpectedQuantizationParams);
  EXPECT_FAILS(Meta::from_shape_and_strides({2, 3}, {kHuge, kHuge}, 1, F32), StrideOverflow);
  EXPECT_FAILS(Meta::from_shape_and_strides({2}, {kHuge}, 1, F32), StorageOffsetOverflow);
  EXPECT_FAILS(Meta::from_shape_and_strides({kHuge, 2}, {0, 0}, 0, F32), ElementCountOverflow);
  EXPECT_FAILS(Meta::quantized_from_shape({2}, QInt8, 1, 128), InvalidQuantizationZeroPoint);
  EXPECT_FAILS(Meta::quantized_from_shape_and_strides({2}, {1}, 0, QUInt8, 1, -1),
               InvalidQuantizationZeroPoint);
  EXPECT_NO_THROW(Meta::from_shape_and_strides({0, kHuge, 2}, {kHuge, 0, 0}, 0, F32));
  EXPECT_NO_THROW(Meta::from_shape_and_strides({3, 3}, {1, 1}, 0, Fp8E4M3));
}

TEST(TensorMeta, ReplacingOneField) {
  const Meta meta = Meta::quantized_per_channel_from_shape({2, 3}, QInt8, {1, 2}, {0, 1}, 0);
  EXPECT_EQ(meta.quantization(), Params::per_channel({1, 2}, {0, 1}, 0));
  EXPECT_EQ(meta.with_dtype(QUInt8).quantization(), meta.quantization());
  EXPECT_EQ(meta.with_dtype(F32), Meta::from_shape({2, 3}, F32));
  EXPECT_EQ(meta.with_storage_offset(4).storage_offset(), 4);
  EXPECT_FAILS(meta.with_quantization({}).validate(), MissingQuantizationParams);
  EXPECT_THAT(printed(meta),
              ::testing::HasSubstr("strides: [3, 1], storage_offset: 0, dtype: int8"));
}

TEST(TensorMeta, FingerprintsArePinnedAndSeeEveryField) {
  const Meta plain = Meta::from_shape({2, 3}, F32);
  const Meta quantized = Meta::quantized_from_shape({2, 3}, QInt8, 0.5F, -3);
  EXPECT_EQ(plain.fingerprint64(), 0xAEEC2F464BE2E407U);
  EXPECT_EQ(quantized.fingerprint64(), 0x44684A900344D745U);
  const Meta different[] = {plain,
                            quantized,
                            Meta::from_shape({3, 3}, F32),
                            Meta::from_shape_and_strides({2, 3}, {1, 2}, 0, F32),
                            plain.with_storage_offset(1),
                            plain.with_dtype(F16),
                            Meta::from_shape({2, 3}, F32, Device::Cuda),
                            quantized.with_quantization(Params::per_tensor(0.5F, 3)),
                            quantized.with_quantization(Params::per_tensor(0.25F, -3)),
                            quantized.with_quantization(Params::per_channel({0.5F}, {-3}, 0))};
  for (const Meta& a : different) {
    for (const Meta& b : different) {
      EXPECT_EQ(a == b, &a == &b);
      EXPECT_EQ(a.fingerprint64() == b.fingerprint64(), &a == &b);
    }
  }
}

}  // namespace
}  // namespace bitlathe::testing
