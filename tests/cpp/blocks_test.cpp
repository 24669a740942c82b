// The GGUF block codecs against libggml, and on hard numbers.
#include <ggml.h>

#include <algorithm>
#include <cmath>

#include "codecs/blocks/block_format.h"
#include "support.h"

namespace bitlathe::testing {
namespace {

using ByteVector = std::vector<std::byte>;

// Rows and tiles fall out of step, and the last tile is ragged.
constexpr std::size_t kColumns = 768;
constexpr std::size_t kValues = 23 * kColumns;

Floats importance_like(std::size_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::lognormal_distribution<float> distribution(0, 1);
  Floats importance(count);
  for (float& weight : importance) weight = distribution(random);
  return importance;
}

double squared_error(const Floats& a, const Floats& b, const Floats& importance = {}) {
  double sum = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    sum += std::pow(double{a[i]} - b[i], 2) *
           (importance.empty() ? 1 : importance[i % importance.size()]);
  }
  return sum;
}

class Blocks : public ::testing::TestWithParam<DType> {
 protected:
  [[nodiscard]] ByteVector encode(const Floats& values, const Floats& importance = {}) const {
    ByteVector bytes(codec.row_bytes(values.size()));
    codec.encode({values, importance}, bytes.data());
    return bytes;
  }

  [[nodiscard]] Floats decode(const ByteVector& bytes) const {
    Floats values(bytes.size() / codec.block_bytes * codec.block_values);
    codec.decode(bytes.data(), values);
    return values;
  }

  [[nodiscard]] ByteVector ggml_encode(const Floats& values, Floats importance) const {
    if (importance.empty() && ggml_quantize_requires_imatrix(type)) importance.assign(kColumns, 1);
    ByteVector bytes(codec.row_bytes(values.size()));
    ggml_quantize_chunk(type, values.data(), bytes.data(), 0,
                        static_cast<std::int64_t>(values.size() / kColumns), kColumns,
                        importance.empty() ? nullptr : importance.data());
    return bytes;
  }

  [[nodiscard]] Floats ggml_decode(const ByteVector& bytes) const {
    Floats values(bytes.size() / codec.block_bytes * codec.block_values);
    ggml_get_type_traits(type)->to_float(bytes.data(), values.data(),
                                         static_cast<std::int64_t>(values.size()));
    return values;
  }

  /// Checks that every target gives the same bytes, that ggml accepts them and that it decodes
  /// them as we do.
  [[nodiscard]] Floats round_trip(const Floats& values, const Floats& importance = {}) const {
    const ByteVector bytes = encode(values, importance);
    EXPECT_TRUE(ggml_validate_row_data(type, bytes.data(), bytes.size()));
    Floats restored = ggml_decode(bytes);
    on_every_target([&] {
      EXPECT_TRUE(encode(values, importance) == bytes);
      EXPECT_TRUE(bits_of(decode(bytes)) == bits_of(restored));
    });
    return restored;
  }

  [[nodiscard]] bool has_zero_level() const {
    return codec.block_format->levels != Levels::Grid && codec.block_format->levels != Levels::Sign;
  }

  const Codec& codec = codec_of(GetParam());
  const ggml_type type = static_cast<ggml_type>(*codec.gguf_type);
  const Floats weights = weight_like(kValues, 1);
  const std::vector<Floats> importances = {{}, importance_like(kColumns, 2)};
};

TEST_P(Blocks, HasGgmlsSizes) {
  EXPECT_EQ(codec.block_values, ggml_blck_size(type));
  EXPECT_EQ(codec.block_bytes, ggml_type_size(type));
  EXPECT_EQ(codec.block_format->block_values, codec.block_values);
  EXPECT_EQ(codec.block_format->block_bytes, codec.block_bytes);
}

TEST_P(Blocks, LosesAboutAsLittleAsGgmlOrLess) {
  for (const Floats& importance : importances) {
    const double ours = squared_error(weights, round_trip(weights, importance), importance);
    EXPECT_LT(ours, 1.03 * squared_error(weights, ggml_decode(ggml_encode(weights, importance)),
                                         importance));
  }
}

TEST_P(Blocks, DecodesGgmlsBytesAsGgmlDoes) {
  for (const Floats& importance : importances) {
    const ByteVector bytes = ggml_encode(weights, importance);
    on_every_target([&] { EXPECT_TRUE(bits_of(decode(bytes)) == bits_of(ggml_decode(bytes))); });
  }
}

TEST_P(Blocks, DecodesAnyBytesAsGgmlDoes) {
  std::mt19937 random(3);
  ByteVector bytes(codec.row_bytes(kValues));
  // ggml decodes MXFP4's NaN scale, 255, as a number, though it refuses files that have one.
  const unsigned kinds = codec.dtype == DType::GgufMxfp4 ? 255 : 256;
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random() % kinds);
  const auto one_nan = [](Floats values) {
    std::ranges::replace_if(values, [](float value) { return std::isnan(value); }, NAN);
    return bits_of(values);
  };
  on_every_target([&] { EXPECT_TRUE(one_nan(decode(bytes)) == one_nan(ggml_decode(bytes))); });
}

TEST_P(Blocks, ABlocksBytesDoNotDependOnItsNeighbours) {
  const Floats& importance = importances[1];
  const ByteVector together = encode(weights, importance);
  for (std::size_t first = 0; first < 4 * kColumns; first += codec.block_values) {
    ByteVector alone(codec.block_bytes);
    codec.encode({std::span(weights).subspan(first, codec.block_values),
                  std::span(importance).subspan(first % kColumns, codec.block_values)},
                 alone.data());
    ASSERT_TRUE(std::equal(alone.begin(), alone.end(), &together[codec.row_bytes(first)])) << first;
  }
}

TEST_P(Blocks, ZerosStayExactZeros) {
  Floats values = weights;
  std::fill_n(values.begin(), 256, 0.0F);
  std::fill_n(values.begin() + 256, 256, -0.0F);
  // One group of zeros among others, with both signs. Some have zero only as a block's scale.
  for (std::size_t i = 544; i < 576 && has_zero_level(); ++i) values[i] = i % 3 == 0 ? 0.0F : -0.0F;
  for (const Floats& importance : importances) {
    const Floats restored = round_trip(values, importance);
    for (std::size_t i = 0; i < 576; ++i) ASSERT_TRUE(values[i] != 0 || restored[i] == 0) << i;
  }
}

TEST_P(Blocks, ARepeatedValueComesBackToTheScalesPrecision) {
  // With a power of two for a scale, levels such as 8 and 12 are all there is.
  const double precision = codec.block_format->levels == Levels::Fp4 ? 0.2 : 0x1p-10;
  for (const float value : {0.7F, -0.7F, 3.0F, -3.0F, 1234.5F, -1234.5F, 55000.0F, -55000.0F}) {
    for (const Floats& importance : importances) {
      for (const float restored : round_trip(Floats(kColumns, value), importance)) {
        ASSERT_NEAR(restored, value, std::abs(value) * precision);
      }
    }
  }
}

TEST_P(Blocks, EveryMagnitudeRoundsAsWellAsF16ScalesAllow) {
  const Floats unit = weight_like(kColumns, 4, 1);
  const double usual =
      squared_error(unit, round_trip(unit)) / squared_error(unit, Floats(kColumns));
  const float peak =
      std::abs(std::ranges::max(unit, {}, [](float value) { return std::abs(value); }));
  for (int exponent = -149; std::ldexp(0.5F, exponent) < codec.largest; ++exponent) {
    // Odd exponents leave some groups far smaller than their block.
    Floats values = unit;
    const float largest = std::min(std::ldexp(1.0F, exponent), codec.largest);
    for (std::size_t i = 0; i < kColumns; ++i) {
      values[i] = std::clamp(values[i] / peak * largest, -largest, largest) *
                  (exponent % 2 != 0 && i / 32 % 2 != 0 ? 1e-6F : 1);
    }
    const Floats restored = round_trip(values, importances[exponent % 3 == 0 ? 1 : 0]);
    // No scale is finer than 2^-24, so a step below half of that may become zero.
    // Signs alone cannot make up for one that becomes 2^-24.
    const int reach =
        std::max(codec.block_format->highest_level, codec.dtype == DType::Q1_0 ? 2 : 1);
    const double finest = kColumns * std::pow(0x1p-25 * reach, 2);
    ASSERT_LE(squared_error(values, restored),
              3 * usual * squared_error(values, Floats(kColumns)) + finest)
        << exponent;
  }
}

TEST_P(Blocks, ColumnsOfNoImportanceStillRoundSensibly) {
  const double plain = squared_error(weights, round_trip(weights));
  EXPECT_LT(squared_error(weights, round_trip(weights, Floats(kColumns, 0))), 1.25 * plain);
  Floats patchy = importances[1];
  for (std::size_t i = 0; i < kColumns; ++i) patchy[i] = i % 3 == 0 || i < 100 ? 0 : patchy[i];
  EXPECT_LT(squared_error(weights, round_trip(weights, patchy)), 4 * plain);
}

// As in SmolLM2-1.7B's blk.7.ffn_down, where an error the size of that column ruins the model.
TEST_P(Blocks, ASmallColumnOfHugeImportanceStaysSmall) {
  constexpr std::size_t kSink = 78;
  Floats values = weights;
  for (std::size_t i = kSink; i < kValues; i += kColumns) values[i] /= 25;
  Floats importance = importances[1];
  importance[kSink] = 2e6F;
  Floats only_sink(kColumns);
  only_sink[kSink] = 1;
  // One bit is a sign, and no more.
  const double allowed = codec.dtype == DType::Q1_0 ? 20 : 1.5;
  EXPECT_LT(squared_error(values, round_trip(values, importance), only_sink),
            allowed * squared_error(values, Floats(kValues), only_sink));
}

TEST_P(Blocks, OnlyTheProportionsOfImportanceMatter) {
  for (const int exponent : {-60, 120}) {
    Floats scaled = importances[1];
    for (float& weight : scaled) weight = std::ldexp(weight, exponent);
    EXPECT_TRUE(encode(weights, scaled) == encode(weights, importances[1]));
  }
}

INSTANTIATE_TEST_SUITE_P(, Blocks, ::testing::ValuesIn(block_types()),
                         ::testing::PrintToStringParamName());

TEST(ReadOnlyBlocks, DecodeAnyBytesAsGgmlDoes) {
  using enum DType;
  for (const DType dtype : {GgufNvfp4, F8_E4M3}) {
    const Codec& codec = codec_of(dtype);
    const auto type = static_cast<ggml_type>(*codec.gguf_type);
    ASSERT_EQ(codec.row_bytes(kValues), ggml_row_size(type, kValues)) << dtype;
    std::mt19937 random(4);
    ByteVector bytes(codec.row_bytes(kValues));
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
    Floats ours(kValues);
    Floats theirs(kValues);
    codec.decode(bytes.data(), ours);
    ggml_get_type_traits(type)->to_float(bytes.data(), theirs.data(), kValues);
    EXPECT_TRUE(std::ranges::equal(ours, theirs, [](float a, float b) {
      return a == b || (std::isnan(a) && std::isnan(b));
    })) << dtype;
  }
}

}  // namespace
}  // namespace bitlathe::testing
