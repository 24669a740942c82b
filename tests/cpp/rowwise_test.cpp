#include "bitlathe/rowwise.h"

#include "tensor_support.h"

namespace bitlathe::testing {
namespace {

using ::testing::ElementsAre;
using Codes = std::vector<std::int8_t>;

TEST(Rowwise, SingleValues) {
  EXPECT_EQ(rowwise::quantize(0.6F, {0.2F, 0.7F}), 109);
  EXPECT_EQ(rowwise::quantize(-0.5F, {-1, 0}), -63);
  EXPECT_EQ(rowwise::quantize(2, {0, 1}), 127);
  EXPECT_EQ(rowwise::quantize(-1e30F, {0, 1}), -127);
  EXPECT_EQ(rowwise::quantize(2, {0, 0}), 0);
  EXPECT_EQ(rowwise::dequantize(109, {0.2F, 0.7F}), 109.0F / 127 * 0.7F);
  EXPECT_FAILS(rowwise::quantize(NAN, {0, 1}), NonFinite);
  EXPECT_FAILS(rowwise::quantize(1, {0, INFINITY}), NonFinite);
}

TEST(Rowwise, OneRange) {
  const Floats values = {0.6F, 0.4F, -0.3F, 0.2F, 0.1F};
  EXPECT_EQ(rowwise::find_max(std::span(values).subspan(1, 3)), 0.4F);
  EXPECT_EQ(rowwise::find_min(values), -0.3F);
  EXPECT_FAILS(rowwise::find_max({}), InvalidArgument);
  Codes codes(7, 9);
  const Range range = rowwise::quantize(values, std::span(codes).subspan(1));
  EXPECT_EQ(range, (Range{-0.3F, 0.6F}));
  EXPECT_THAT(codes, ElementsAre(9, 127, 85, -63, 42, 21, 9));
  Floats restored(5);
  rowwise::dequantize(restored, std::span(codes).subspan(1), range);
  EXPECT_THAT(rowwise::loss(values, restored), near(0.006299205));
  EXPECT_THAT(rowwise::loss(TensorData::from(values), TensorData::from(restored)),
              near(0.003937003));
}

TEST(Rowwise, ARangeForEachRow) {
  const Floats values = {.1F, .2F, .3F, .4F, .5F, .6F, .4F, .3F, .2F, .1F};
  Codes codes(10);
  const auto ranges = rowwise::quantize(values, codes, {2, 5});
  EXPECT_THAT(ranges, ElementsAre(Range{.1F, .5F}, Range{.1F, .6F}));
  EXPECT_THAT(codes, ElementsAre(25, 51, 76, 102, 127, 127, 85, 64, 42, 21));
  Floats restored(10);
  rowwise::dequantize(restored, codes, ranges, {2, 5});
  EXPECT_EQ(restored[7], 64.0F / 127 * .6F);
  EXPECT_FAILS(rowwise::quantize(values, codes, {10}), ShapeMismatch);
  EXPECT_FAILS(rowwise::quantize(values, codes, {3, 3}), ShapeMismatch);
  EXPECT_FAILS(rowwise::dequantize(restored, codes, ranges, {5, 2}), ShapeMismatch, "each row");
}

TEST(Rowwise, TensorsFollowTheFormulasOnEveryTarget) {
  // Few digits make many ties.
  const TensorData tensor = weights({7, 3, 211}).convert_dtype(Fp8E4M3).convert<float>();
  const Floats values = tensor.to_vec<float>();
  on_every_target([&] {
    Codes codes(values.size());
    const auto ranges = rowwise::quantize(tensor, codes);
    TensorData restored = TensorData::zeros(tensor.shape());
    rowwise::dequantize(restored, codes, ranges);
    ASSERT_EQ(ranges.size(), 7);
    for (std::size_t i = 0; i < values.size(); ++i) {
      const float threshold = std::max(-ranges[i / 633].min, ranges[i / 633].max);
      ASSERT_EQ(codes[i], std::floor(double{values[i]} / threshold * 127 + 0.5));
      ASSERT_EQ(restored.as_slice<float>()[i], static_cast<float>(codes[i]) / 127 * threshold);
    }
  });
}

TEST(Rowwise, HonoursViewsAndChecksBeforeWriting) {
  TensorData storage(Floats{9, 1, 9, -0.5F, 9}, {5});
  TensorData view = storage.view_mut(TensorMeta::from_shape_and_strides({2}, {2}, 1, F32));
  Codes codes(2);
  rowwise::quantize(view, codes);
  EXPECT_THAT(codes, ElementsAre(127, -63));
  rowwise::dequantize(view, codes, std::vector<Range>{{0, 127}});
  EXPECT_EQ(storage.to_vec<float>(), (Floats{9, 127, 9, -63, 9}));

  EXPECT_FAILS(rowwise::quantize(storage, codes), ShapeMismatch, "room for 2");
  EXPECT_FAILS(rowwise::quantize(TensorData({1.0F}, {}), codes), ShapeMismatch, "rank 0");
  EXPECT_FAILS(rowwise::quantize(TensorData({1.0F, NAN}, {2, 1}), codes), NonFinite);
  EXPECT_THAT(codes, ElementsAre(127, -63));
}

TEST(Rowwise, RelativeLossDividesByMagnitudes) {
  const auto loss = [](const Floats& before, const Floats& after) {
    return rowwise::loss(TensorData::from(before), TensorData::from(after));
  };
  EXPECT_EQ(loss({1, -1}, {1, 0}), 0.5);
  EXPECT_EQ(loss({0}, {0}), 0);
  EXPECT_EQ(loss({0}, {1}), INFINITY);
  EXPECT_FAILS(loss({0}, {0, 0}), ShapeMismatch);
}

}  // namespace
}  // namespace bitlathe::testing
