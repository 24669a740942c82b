#include "bitlathe/calibration.h"

#include <cfloat>
#include <numeric>

#include "bitlathe/quantize.h"
#include "tensor_support.h"

namespace bitlathe::testing {
namespace {

CalibrationData statistics(const Floats& values, std::size_t bins = 2048) {
  return CalibrationData(TensorData::borrow(values, {values.size()}), bins);
}

void expect_exact(const CalibrationData& data, Floats values) {
  std::ranges::sort(values);
  const auto count = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  const Histogram histogram = data.histogram();
  std::vector<std::uint64_t> counts(data.options().num_bins);
  double squares = 0;
  std::size_t bin = 0;
  for (const double value : values) {
    squares += (value - mean) * (value - mean);
    while (value >= histogram.start + static_cast<double>(bin + 1) * histogram.bin_width) ++bin;
    ++counts.at(bin);
  }
  EXPECT_EQ(data.num_samples(), values.size());
  EXPECT_EQ(data.min(), values.front());
  EXPECT_EQ(data.max(), values.back());
  EXPECT_NEAR(data.mean(), mean, 1e-9 * (std::abs(mean) + data.std_dev()));
  EXPECT_THAT(data.std_dev(), near(std::sqrt(squares / count)));
  EXPECT_LE(histogram.start, values.front());
  EXPECT_TRUE(histogram.counts == counts);
  for (const double p : {0.01, 1.0, 25.0, 50.0, 90.0, 99.99}) {
    EXPECT_NEAR(data.percentile(p), values[std::size_t(std::ceil(p * count / 100)) - 1],
                std::max(data.dynamic_range() / double(counts.size()), double{FLT_MIN}));
  }
}

TEST(Calibration, Examples) {
  CalibrationData data = statistics({1, 2, 3, 4, 5}, 10);
  EXPECT_EQ(data.mean(), 3);
  EXPECT_THAT(data.std_dev(), near(1.4142136));
  EXPECT_NEAR(data.percentile(50), 3, 0.4);
  EXPECT_EQ(data.percentile(-5), 1);
  EXPECT_EQ(data.percentile(100), 5);
  data.update(Floats{6, 7, 8, 9, 10});
  EXPECT_EQ(data.num_samples(), 10);
  EXPECT_EQ(data.mean(), 5.5);
  EXPECT_THAT(data.std_dev(), near(2.8722813));
  EXPECT_THAT(statistics({-4, 4}).symmetric_scale(Q8_0), near(4.0 / 127));
  EXPECT_EQ(statistics({-5, 10}).dynamic_range(), 15);
  EXPECT_THAT(statistics({-5, 10}).asymmetric_scale(Q8_0).scale, near(1.0 / 17));
  EXPECT_THAT(statistics({-5, 10}).asymmetric_scale(Q8_0).zero_point, near(85));
}

TEST(Calibration, ScalesFollowTheCodeRange) {
  const std::tuple<DType, double, double, std::size_t, std::size_t> table[] = {
      {Q8_0, 127, 255, 32, 34}, {Q4_0, 7, 15, 32, 18},    {Q4_1, 7, 15, 32, 20},
      {Q5_0, 15, 31, 32, 22},   {Q5_1, 15, 31, 32, 24},   {F16, 1, 1, 1, 2},
      {F32, 1, 1, 1, 4},        {QUInt8, 127, 255, 1, 1}, {QInt4, 7, 15, 2, 1}};
  const CalibrationData data = statistics({2, 3});
  for (const auto& [dtype, symmetric, asymmetric, values, bytes] : table) {
    EXPECT_THAT(data.symmetric_scale(dtype), near(3 / symmetric));
    EXPECT_THAT(data.asymmetric_scale(dtype).zero_point, near(-2 * asymmetric));
    EXPECT_EQ(block_values(dtype), values);
    EXPECT_EQ(block_bytes(dtype), bytes);
  }
  EXPECT_EQ(statistics({0, 0}).symmetric_scale(Q8_0), 1);
  EXPECT_EQ(statistics({4, 4}).asymmetric_scale(Q8_0), (AsymmetricScale{1, -4}));
}

TEST(Calibration, IsExactForAnyDataOnEveryTarget) {
  Floats rectified = weight_like(5001, 2);
  for (float& value : rectified) value = std::max(value, -0.0F);
  Floats offset = weight_like(9000, 3);
  for (float& value : offset) value += 55000;
  for (const Floats& values :
       {weight_like(5001, 1), rectified, offset, weight_like(99, 4, 1e-42F), Floats(7, -3.7F),
        Floats{0}, Floats{-FLT_MAX, FLT_MAX, 1}, Floats{-1e30F, -1e-40F}}) {
    for (const std::size_t bins : {1, 10, 2048}) {
      const CalibrationData first = statistics(values, bins);
      expect_exact(first, values);
      on_every_target([&] { EXPECT_EQ(statistics(values, bins), first); });
    }
  }
}

TEST(Calibration, StaysExactThroughGrowingBatchesAndMerges) {
  CalibrationData updated;
  CalibrationData merged;
  Floats all;
  for (int batch = 0; batch < 1000; ++batch) {
    const Floats values = weight_like(20, batch, 1e-20F * std::pow(1.06F, float(batch)));
    updated.update(values);
    CalibrationData next = statistics(values);
    next.merge(merged);
    merged = next;
    all.insert(all.end(), values.begin(), values.end());
  }
  expect_exact(updated, all);
  EXPECT_EQ(merged.histogram(), updated.histogram());
  EXPECT_EQ(statistics(all).histogram(), updated.histogram());
  EXPECT_THAT(merged.std_dev(), near(updated.std_dev()));
}

TEST(Calibration, ThreadsAndViewsChangeNothing) {
  const TensorData tensor = weights({900, 700});
  const TensorData copy = transposed(tensor).contiguous();
  EXPECT_EQ(CalibrationData(transposed(tensor)),
            CalibrationData(copy, 2048, Context({.threads = 1})));
  EXPECT_EQ(CalibrationData(tensor).histogram(), CalibrationData(copy).histogram());
}

TEST(Calibration, CountsPast32Bits) {
  CalibrationData data = statistics({1, 1, 1, 3}, 4);
  for (int doubling = 0; doubling < 40; ++doubling) data.merge(data);
  EXPECT_EQ(data.num_samples(), 4ULL << 40);
  EXPECT_EQ(data.histogram().counts[0], 3ULL << 40);
  EXPECT_THAT(data.std_dev(), near(std::sqrt(0.75)));
}

TEST(Calibration, BadInputIsRefusedOrSkippedAndCounted) {
  EXPECT_FAILS(statistics({}), InvalidArgument);
  EXPECT_FAILS(statistics({1}, 0), InvalidArgument, "bins");
  CalibrationData data = statistics({1, 2});
  const CalibrationData before = data;
  data.update(Floats());
  EXPECT_FAILS(data.update(Floats{9, INFINITY}), NonFinite, "element 1");
  EXPECT_FAILS(data.merge(statistics({1}, 10)), InvalidArgument, "bins");
  EXPECT_FAILS(data.percentile(NAN), InvalidArgument);
  EXPECT_EQ(data, before);

  CalibrationData skipping({.non_finite = NonFinite::Skip});
  skipping.update(Floats{NAN, -INFINITY});
  EXPECT_FAILS(skipping.mean(), NonFinite, "all 2 values");
  skipping.update(Floats{1, NAN, 2});
  EXPECT_EQ(skipping.num_skipped(), 3);
  expect_exact(skipping, {1, 2});
}

TEST(RangeMethod, SimpleMethods) {
  Floats values(1001);
  std::iota(values.begin(), values.end(), -300.0F);
  const CalibrationData data = statistics(values);
  EXPECT_EQ(data.range(RangeMethod::min_max()), (Range{-300, 700}));
  EXPECT_NEAR(data.range(RangeMethod::percentile(90)).min, -200, 0.5);
  EXPECT_NEAR(data.range(RangeMethod::percentile(90)).max, 600, 0.5);
  EXPECT_THAT(data.range(RangeMethod::std_dev(1)).max, near(200 + data.std_dev()));
  EXPECT_EQ(data.range(RangeMethod::std_dev(3)), (Range{-300, 700}));
  EXPECT_EQ(statistics({-250, 750}).params(RangeMethod::min_max(), {QUInt4}),
            QuantizationParams::per_tensor(1000.0F / 15, 4));
  EXPECT_FAILS(data.params(RangeMethod::min_max(), {NF4}), InvalidArgument, "per tensor");
  for (const char* name : {"minmax", "percentile:99.9", "stddev:2.5", "entropy", "mse"}) {
    EXPECT_EQ(RangeMethod::parse(name).name(), name);
    EXPECT_EQ(statistics({4, 4}).range(RangeMethod::parse(name)), (Range{4, 4}));
  }
  for (const char* name : {"", "kl", "mse:2", "percentile:20", "percentile:x", "stddev:nan"}) {
    EXPECT_FAILS(RangeMethod::parse(name), InvalidArgument) << name;
  }
}

TEST(RangeMethod, LeastSquaresMatchesTryingEveryRangeOnTheData) {
  Floats values = weight_like(20000, 5);
  for (float& value : values) value = value < 0 ? value / 3 : value;
  const TensorData tensor = TensorData::from(values);
  const CalibrationData data(tensor);
  for (const char* name : {"int8", "int4", "int2", "uint4", "uint3,offset", "fp4_e2m1"}) {
    const Scheme scheme = Scheme::parse(name);
    const auto error = [&](Range range) {
      return measure_error(tensor, quantize(tensor, scheme, choose_params({&range, 1}, scheme)))
          .rmse();
    };
    double least = INFINITY;
    for (int low = 1; low <= 20; ++low) {
      for (int high = 1; high <= 20; ++high) {
        least =
            std::min(least, error({data.min() * float(low) / 20, data.max() * float(high) / 20}));
      }
    }
    EXPECT_LT(error(data.range(RangeMethod::mse(), scheme)), 1.005 * least) << name;
  }
}

TEST(RangeMethod, EntropyDropsOutliersAndKeepsWhatIsEven) {
  std::mt19937 engine(1);
  const auto drawn = [&](const Distribution& distribution) {
    return TensorData::random({200000}, distribution, engine);
  };
  const RangeMethod entropy = RangeMethod::entropy();
  EXPECT_GT(CalibrationData(drawn(Distribution::uniform(-1, 1))).range(entropy).max, 0.98);

  TensorData normal = drawn(Distribution::normal(0, 1));
  normal.as_mut_slice<float>()[0] = 40;
  const float kept = CalibrationData(normal).range(entropy).max;
  EXPECT_GT(kept, 3);
  EXPECT_LT(kept, 7);
  EXPECT_LT(CalibrationData(normal).range(entropy, {QInt4}).max, kept);

  // A heap of exact zeros, as after a rectifier, must not pull the range in.
  for (float& value : normal.as_mut_slice<float>()) value = std::max(value - 1, 0.0F);
  EXPECT_GT(CalibrationData(normal).range(entropy, {QUInt8}).max, 2.5);
}

}  // namespace
}  // namespace bitlathe::testing
