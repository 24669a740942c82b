#include "rounding/error_feedback.h"

#include <ggml.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "bitlathe/quantize.h"
#include "calibrate/sinks.h"
#include "engine/size_allocation.h"
#include "support.h"

namespace bitlathe::testing {
namespace {

// Two windows, and a last panel that is not full.
constexpr std::size_t kLayerWidth = 512;
constexpr std::size_t kRows = 67;

/// Neighbouring columns, and columns half a row apart, move together. Every 37th is large.
Floats correlated_inputs(std::size_t samples, unsigned seed) {
  Floats inputs = weight_like(samples * kLayerWidth, seed, 1);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (i % kLayerWidth >= kLayerWidth / 2)
      inputs[i] = inputs[i - kLayerWidth / 2] + 0.3F * inputs[i];
    else if (i % kLayerWidth != 0)
      inputs[i] = 0.9F * inputs[i - 1] + 0.4F * inputs[i];
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) inputs[i] *= i % kLayerWidth % 37 == 0 ? 5 : 1;
  return inputs;
}

const Hessian& hessian() {
  static const Hessian gathered = [] {
    Hessian sums(kLayerWidth);
    Floats inputs = correlated_inputs(4096, 1);
    sums.update(inputs);
    return sums;
  }();
  return gathered;
}

double product_error(const Floats& weights, const Floats& restored, const Floats& inputs) {
  Floats errors(weights.size());
  std::ranges::transform(weights, restored, errors.begin(), std::minus());
  double sum = 0;
  for (const float* row = errors.data(); row != errors.data() + errors.size(); row += kLayerWidth) {
    for (std::size_t first = 0; first < inputs.size(); first += kLayerWidth)
      sum += std::pow(std::inner_product(row, row + kLayerWidth, &inputs[first], 0.0F), 2);
  }
  return sum;
}

/// The loss by its definition: each column's error, once the earlier ones have been fed forward.
double reference_loss(const FeedbackFactor& factor, const Floats& weights, const Floats& restored) {
  double loss = 0;
  for (std::size_t first = 0; first < weights.size(); first += kLayerWidth) {
    std::array<double, kLayerWidth> misses;
    for (std::size_t j = 0; j < kLayerWidth; ++j)
      misses[j] = weights[first + factor.column(j)] - restored[first + factor.column(j)];
    for (std::size_t j = 0; j < kLayerWidth; ++j) {
      const float* couplings = factor.at(j, 0);
      double* later = misses.data();
      const double error = later[j] / couplings[j];
      for (std::size_t k = j + 1; k < kLayerWidth; ++k) later[k] -= error * couplings[k];
      loss += error * error;
    }
  }
  return loss;
}

class ErrorFeedback : public ::testing::TestWithParam<DType> {
 protected:
  /// As ggml decodes the result.
  Floats round(const Floats& weights) {
    std::vector<std::byte> bytes(codec.row_bytes(weights.size()));
    loss = round_to_blocks(*codec.block_format, factor, weights, bytes.data());
    const auto type = static_cast<ggml_type>(*codec.gguf_type);
    EXPECT_TRUE(ggml_validate_row_data(type, bytes.data(), bytes.size()));
    Floats restored(weights.size());
    ggml_get_type_traits(type)->to_float(bytes.data(), restored.data(),
                                         static_cast<std::int64_t>(restored.size()));
    return restored;
  }

  const Codec& codec = codec_of(GetParam());
  const FeedbackFactor factor{hessian(), act_order_for({&codec.block_format, 1}),
                              Context::shared()};
  double loss = 0;
};

TEST_P(ErrorFeedback, LosesFarLessOnUnseenInputsThanImportanceAlone) {
  const Floats weights = weight_like(kRows * kLayerWidth, 2);
  const Floats unseen = correlated_inputs(16, 3);
  const Floats importance(hessian().squares().begin(), hessian().squares().end());
  std::vector<std::byte> bytes(codec.row_bytes(weights.size()));
  Floats plain(weights.size());
  codec.encode({weights, importance}, bytes.data());
  codec.decode(bytes.data(), plain);
  const double plain_error = product_error(weights, plain, unseen);

  on_every_target([&] {
    const Floats restored = round(weights);
    EXPECT_LT(product_error(weights, restored, unseen), 0.5 * plain_error);
    EXPECT_NEAR(loss / reference_loss(factor, weights, restored), 1, 1e-3);
  });
}

TEST(Sinks, AHugeInputCountsForMoreThanAShortenedOne) {
  constexpr std::size_t kSamples = 2048;
  Floats inputs = weight_like(kSamples * kLayerWidth, 7, 1);
  for (float& value : std::span(inputs).first(kLayerWidth)) value *= 300;
  const Floats huge(inputs.begin(), inputs.begin() + kLayerWidth);
  const Floats unseen = weight_like(16 * kLayerWidth, 8, 1);
  const std::vector<InputWeight> found = weigh_inputs(inputs, kLayerWidth, {});
  EXPECT_EQ(std::ranges::count(found, 0.0F, &InputWeight::extra), kSamples - 1);

  const Floats weights = weight_like(kRows * kLayerWidth, 9);
  const Codec& codec = codec_of(DType::Q4_0);
  const auto errors_with = [&](float extra) {
    Hessian sums(kLayerWidth);
    Floats kept;
    HessianAccess::admit(sums, inputs, kept);
    HessianAccess::emphasize(sums, huge, extra, kept);
    HessianAccess::add_products(sums, kept, Context::shared());
    const FeedbackFactor factor(sums, act_order_for({&codec.block_format, 1}), Context::shared());
    EXPECT_EQ(factor.quality(), FeedbackFactor::Quality::Full);
    std::vector<std::byte> bytes(codec.row_bytes(weights.size()));
    round_to_blocks(*codec.block_format, factor, weights, bytes.data());
    Floats restored(weights.size());
    codec.decode(bytes.data(), restored);
    return std::pair(product_error(weights, restored, huge),
                     product_error(weights, restored, unseen));
  };
  const auto [shortened, others] = errors_with(0);
  const auto [emphasized, others_then] = errors_with(found.front().extra);
  EXPECT_LT(emphasized, 0.2 * shortened);
  EXPECT_LT(others_then, 1.15 * others);
}

TEST(BandedHessian, IsTheFullOneWithinItsBandsAndFeedsBackThere) {
  // The last band is narrower.
  constexpr std::size_t kWidth = 768;
  ASSERT_EQ(band_width(kWidth, 512), 512U);
  Floats inputs = weight_like(2000 * kWidth, 5, 1);
  for (std::size_t i = 1; i < inputs.size(); ++i)
    inputs[i] = 0.9F * inputs[i - 1] + 0.4F * inputs[i];
  Hessian full(kWidth);
  Hessian banded = HessianAccess::banded(kWidth, 512);
  for (Hessian* sums : {&full, &banded}) sums->update(inputs);
  for (std::size_t i = 0; i < kWidth; i += 3) {
    for (std::size_t j = 0; j < kWidth; j += 5)
      ASSERT_NEAR(banded.at(i, j), i / 512 == j / 512 ? full.at(i, j) : 0, 1e-4 * full.at(i, i));
  }

  // Only neighbours move together, so the bands lose next to nothing.
  const TensorData weights(weight_like(kRows * kWidth, 6), {kRows, kWidth});
  const auto loss = [&](const TensorData& rounded) {
    const TensorData restored = dequantize(rounded);
    Floats errors(kRows * kWidth);
    std::ranges::transform(weights.as_slice<float>(), restored.as_slice<float>(), errors.begin(),
                           std::minus());
    double sum = 0;
    for (std::size_t row = 0; row < errors.size(); row += kWidth) {
      for (std::size_t first = 0; first < 50 * kWidth; first += kWidth)
        sum += std::pow(
            std::inner_product(&errors[row], &errors[row] + kWidth, &inputs[first], 0.0), 2);
    }
    return sum;
  };
  for (const char* name : {"q4_k", "int4,group:32"}) {
    const Scheme scheme = Scheme::parse(name);
    const double found = loss(quantize(weights, scheme, banded));
    EXPECT_LT(found, 1.1 * loss(quantize(weights, scheme, full))) << name;
    EXPECT_LT(found, 0.7 * loss(quantize(weights, scheme))) << name;
  }
}

TEST_P(ErrorFeedback, KeepsZerosAndStaysFiniteAtEveryMagnitude) {
  Floats weights = weight_like(kRows * kLayerWidth, 4, 1);
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const auto row = static_cast<int>(i / kLayerWidth);
    weights[i] =
        row == 0 ? 0
                 : std::clamp(std::ldexp(weights[i], 3 * row - 160), -codec.largest, codec.largest);
  }
  const Floats restored = round(weights);
  EXPECT_EQ(std::count(restored.begin(), restored.begin() + kLayerWidth, 0), kLayerWidth);
  EXPECT_TRUE(std::ranges::all_of(restored, [](float value) { return std::isfinite(value); }));
}

INSTANTIATE_TEST_SUITE_P(, ErrorFeedback, ::testing::ValuesIn(block_types()),
                         ::testing::PrintToStringParamName());

TEST(Hessian, IsThePlainSumWhateverTheThreadsAndBatches) {
  // Wider than one tile of sums.
  constexpr std::size_t kWidth = 1030;
  std::mt19937 random(6);
  Floats inputs(24 * kWidth);
  for (float& value : inputs) value = static_cast<float>(random() % 9) - 4;
  Hessian whole(kWidth);
  whole.update(TensorData(inputs, {2, 12, kWidth}), Context({.threads = 3}));
  Hessian merged(kWidth);
  Hessian rest(kWidth);
  merged.update(std::span(inputs).first(5 * kWidth), Context({.threads = 1}));
  rest.update(std::span(inputs).subspan(5 * kWidth));
  merged.merge(rest);

  EXPECT_EQ(merged.num_samples(), 24);
  EXPECT_TRUE(merged.matrix() == whole.matrix());
  for (const auto& [i, j] : {std::pair(0, 0), {7, 1029}, {1025, 3}, {1024, 1028}}) {
    float sum = 0;
    for (std::size_t at = 0; at < inputs.size(); at += kWidth)
      sum += inputs[at + i] * inputs[at + j];
    EXPECT_EQ(whole.at(i, j), sum);
  }
}

TEST(Hessian, QuantizesAnySchemeWithFarLessErrorInTheProducts) {
  const Floats weights = weight_like(kRows * kLayerWidth, 2);
  const TensorData matrix(weights, {kRows, kLayerWidth});
  const Floats unseen = correlated_inputs(16, 3);
  for (const char* name : {"int8", "int4,channel", "uint4,group:48", "int4,channel:1",
                           "uint4,offset,group:8:0", "nf4", "fp8_e4m3", "nvfp4", "mxfp4", "q4_k"}) {
    const Scheme scheme = Scheme::parse(name);
    const TensorData plain = quantize(matrix, scheme);
    const TensorData fed = quantize(matrix, scheme, hessian(), Context({.threads = 3}));
    EXPECT_TRUE(fed.meta() == plain.meta()) << name;
    EXPECT_TRUE(fed == quantize(matrix, scheme, hessian(), Context({.threads = 1}))) << name;
    EXPECT_LT(product_error(weights, dequantize(fed).iter<float>(), unseen),
              0.5 * product_error(weights, dequantize(plain).iter<float>(), unseen))
        << name;
  }
}

TEST(Hessian, OfUnrelatedInputsLeavesSeparateScalesTheirPlainCodes) {
  const TensorData matrix(weight_like(kRows * kLayerWidth, 2), {kRows, kLayerWidth});
  Hessian diagonal(kLayerWidth, Hessian::Form::Diagonal);
  diagonal.update(correlated_inputs(64, 1));
  const Scheme scheme = Scheme::parse("uint4,group:32");
  EXPECT_TRUE(quantize(matrix, scheme, diagonal) == quantize(matrix, scheme));
}

TEST(Hessian, OfTheDiagonalFormServesRowsTooLongForTheFullOne) {
  constexpr std::size_t kLongRow = Hessian::kMostColumns + 32;
  const TensorData matrix(weight_like(kLongRow, 2), {1, kLongRow});
  Hessian diagonal(kLongRow, Hessian::Form::Diagonal);
  diagonal.update(weight_like(kLongRow, 3));
  const Scheme scheme = Scheme::parse("uint4,group:32");
  EXPECT_TRUE(quantize(matrix, scheme, diagonal) == quantize(matrix, scheme));
}

TEST(Hessian, SkipsAndCountsRowsThatAreNotFinite) {
  Hessian sums(2);
  Floats rows = {1, 2, NAN, 5, 3, -1, 0, INFINITY};
  sums.update(rows);
  EXPECT_EQ(sums.num_samples(), 2);
  EXPECT_EQ(sums.num_skipped(), 2);
  EXPECT_THAT(sums.squares(), ::testing::ElementsAre(10, 5));
  EXPECT_EQ(sums.at(0, 1), -1);
  EXPECT_EQ(sums.at(1, 1), 5);
}

TEST(Hessian, OneHugeRowCountsInTheSquaresButDoesNotDrownTheProducts) {
  Hessian sums(2);
  Floats rows = {55000, 0, 0, 1, 0, 1};
  sums.update(rows);
  EXPECT_EQ(sums.squares()[0], 55000.0 * 55000);
  EXPECT_LT(sums.at(0, 0), 100 * sums.at(1, 1));
}

TEST(FeedbackFactor, TakesImportantColumnsFirstWithinTheirRuns) {
  Hessian sums(8);
  Floats row = {1, 2, 4, 3, 1, 9, 6, 5};
  sums.update(row);
  const auto order = [&](const ActOrder& wanted) {
    const FeedbackFactor factor(sums, wanted, Context::shared());
    std::vector<std::size_t> columns(8);
    for (std::size_t j = 0; j < 8; ++j) columns[j] = factor.column(j);
    return columns;
  };
  EXPECT_THAT(order({{4, 1}}), ::testing::ElementsAre(5, 6, 7, 4, 2, 3, 1, 0));
  EXPECT_THAT(order({{4, 2}}), ::testing::ElementsAre(4, 5, 6, 7, 2, 3, 0, 1));
}

TEST(FeedbackFactor, DampsMoreAndThenFallsBackToTheDiagonal) {
  // Two columns whose correlation is beyond 1, as rounding could leave it.
  const auto quality = [](float between) {
    const TensorData sums(Floats{1, between, between, 1}, {2, 2});
    return FeedbackFactor(Hessian::from_matrix(sums, 1000), {}, Context::shared()).quality();
  };
  EXPECT_EQ(quality(1), FeedbackFactor::Quality::Full);
  EXPECT_EQ(quality(1.3F), FeedbackFactor::Quality::Damped);
  EXPECT_EQ(quality(1000), FeedbackFactor::Quality::Diagonal);
}

TEST(SizeChoice, FindsTheCheapestChoiceThatFits) {
  std::mt19937 random(5);
  for (int round = 0; round < 40; ++round) {
    // Every other round has sizes too large to be counted byte by byte.
    const std::size_t unit = round % 2 == 0 ? 1 : 1'000'003;
    std::vector<std::vector<SizedOption>> items(4, std::vector<SizedOption>(4));
    for (auto& options : items) {
      for (SizedOption& option : options)
        option = {(1 + random() % 50) * unit, static_cast<double>(random() % 100)};
      options[random() % 4].bytes = unit;
    }
    const std::size_t budget = (4 + random() % 120) * unit + unit / 2;
    const auto cost_of = [&](auto option_of) {
      SizedOption total{0, 0};
      for (std::size_t i = 0; i < 4; ++i)
        total = {total.bytes + items[i][option_of(i)].bytes,
                 total.cost + items[i][option_of(i)].cost};
      return total.bytes <= budget ? total.cost : INFINITY;
    };
    double least = INFINITY;
    for (std::size_t all = 0; all < 256; ++all)
      least = std::min(least, cost_of([&](std::size_t i) { return all >> 2 * i & 3; }));
    const std::vector<std::size_t> chosen = choose_within(items, budget);
    EXPECT_EQ(cost_of([&](std::size_t i) { return chosen[i]; }), least);
  }
}

}  // namespace
}  // namespace bitlathe::testing
