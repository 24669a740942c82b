#include "bitlathe/error_measures.h"

#include <cmath>
#include <optional>

#include "support.h"

namespace bitlathe::testing {
namespace {

ErrorMeasures measured(const std::vector<float>& original, const std::vector<float>& restored) {
  ErrorMeasures measures;
  measures.add(original, restored);
  return measures;
}

void expect_definitions(const std::vector<float>& original, const std::vector<float>& restored) {
  double l1 = 0, magnitude = 0, noise = 0, xx = 0, yy = 0, xy = 0, largest = 0;
  for (std::size_t i = 0; i < original.size(); ++i) {
    const double x = original[i], y = restored[i];
    l1 += std::abs(x - y);
    magnitude += std::abs(x);
    noise += (x - y) * (x - y);
    xx += x * x;
    yy += y * y;
    xy += x * y;
    largest = std::max(largest, std::abs(x - y));
  }
  std::optional<ErrorMeasures> first;
  on_every_target([&] {
    const ErrorMeasures found = measured(original, restored);
    EXPECT_EQ(found.count(), original.size());
    EXPECT_NEAR(found.l1_loss() / l1, 1, 1e-6);
    EXPECT_NEAR(found.relative_l1_loss() * magnitude / l1, 1, 1e-6);
    EXPECT_NEAR(found.rmse() / std::sqrt(noise / double(original.size())), 1, 1e-6);
    EXPECT_NEAR(found.snr_db(), 10 * std::log10(xx / noise), 1e-5);
    EXPECT_NEAR(found.max_error() / largest, 1, 1e-6);
    EXPECT_NEAR(found.cosine(), xy / std::sqrt(xx * yy), 1e-6);
    EXPECT_EQ(found, first.value_or(found));
    first = found;
  });
}

TEST(ErrorMeasures, FollowTheirDefinitionsAtEveryMagnitudeAndLength) {
  for (const float scale : {1e-40F, 1e-25F, 1e-17F, 1.0F, 1e18F, 1e36F}) {
    for (const std::size_t count : {1, 15, 16, 37, 5000}) {
      const auto original = weight_like(count, 1, scale);
      auto restored = weight_like(count, 2, scale / 50);
      expect_definitions(original, restored);
      for (std::size_t i = 0; i < count; ++i) restored[i] += original[i];
      expect_definitions(original, restored);
    }
  }
}

TEST(ErrorMeasures, MergingEqualsAdding) {
  ErrorMeasures merged = measured({1, 2}, {1, 3});
  ErrorMeasures other = measured({-4, 0}, {-2, 0});
  other.add_clipped(1);
  merged.merge(other);
  ErrorMeasures whole = measured({1, 2, -4, 0}, {1, 3, -2, 0});
  whole.add_clipped(1);
  EXPECT_EQ(merged, whole);
  EXPECT_EQ(merged.share_clipped(), 0.25);
}

TEST(ErrorMeasures, ZerosAndNonFiniteValues) {
  for (const auto& same : {ErrorMeasures(), measured({0, 0}, {0, 0}),
                           measured({1, -INFINITY, NAN}, {1, -INFINITY, NAN})}) {
    EXPECT_EQ(same.relative_l1_loss(), 0);
    EXPECT_EQ(same.rmse(), 0);
    EXPECT_EQ(same.snr_db(), INFINITY);
    EXPECT_EQ(same.cosine(), 1);
  }
  EXPECT_EQ(measured({0}, {1}).relative_l1_loss(), INFINITY);
  EXPECT_EQ(measured({1}, {0}).cosine(), 0);
  EXPECT_TRUE(std::isnan(measured({1, 2}, {NAN, 3}).max_error()));
  EXPECT_THAT([] { measured({1}, {1, 2}); }, fails_with(ErrorCode::ShapeMismatch));
}

}  // namespace
}  // namespace bitlathe::testing
