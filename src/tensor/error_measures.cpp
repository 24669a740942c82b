#include "bitlathe/error_measures.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <ostream>

#include "core/fail.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/error_measures.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "core/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {
namespace {

/// Value i goes to running sum i % kSums whatever the vector width, so all targets agree. More
/// sums would not fit in AVX2's registers.
constexpr std::size_t kSums = 8;
using DSums = hn::CappedTag<float, kSums>;
using VSums = hn::Vec<DSums>;
constexpr std::size_t kWidth = hn::MaxLanes(DSums());
constexpr std::size_t kVectors = kSums / kWidth;

HWY_INLINE double total(const VSums* vectors) {
  HWY_ALIGN float sums[kSums];
  for (std::size_t v = 0; v < kVectors; ++v) hn::Store(vectors[v], DSums(), sums + v * kWidth);
  std::array<double, 4> quarters = {};
  for (std::size_t i = 0; i < kSums; ++i) quarters[i % 4] += sums[i];
  return (quarters[0] + quarters[1]) + (quarters[2] + quarters[3]);
}

/// The sums of |x|, |x - y|, x², y² and (x - y)², then the largest |x - y|.
HWY_FLATTEN std::array<double, 6> sum_errors(const float* original, const float* restored,
                                             std::size_t count) {
  const DSums d;
  VSums sums[5][kVectors];
  for (auto& sum : sums) std::ranges::fill(sum, hn::Zero(d));
  VSums largest = hn::Zero(d);
  const auto add = [&](const float* xs, const float* ys) HWY_ATTR {
    VSums worst = hn::Zero(d);
    for (std::size_t v = 0; v < kVectors; ++v) {
      const VSums x = hn::LoadU(d, xs + v * kWidth);
      const VSums y = hn::LoadU(d, ys + v * kWidth);
      const VSums error = hn::AbsDiff(x, y);
      sums[0][v] = hn::Add(sums[0][v], hn::Abs(x));
      sums[1][v] = hn::Add(sums[1][v], error);
      sums[2][v] = hn::Add(sums[2][v], hn::Mul(x, x));
      sums[3][v] = hn::Add(sums[3][v], hn::Mul(y, y));
      sums[4][v] = hn::Add(sums[4][v], hn::Mul(error, error));
      worst = v == 0 ? error : hn::Max(worst, error);
    }
    largest = hn::Max(largest, worst);
  };
  const std::size_t whole = count / kSums * kSums;
  if (whole != count) {
    float padded[2][kSums] = {};
    std::copy(original + whole, original + count, padded[0]);
    std::copy(restored + whole, restored + count, padded[1]);
    add(padded[0], padded[1]);
  }
  for (std::size_t i = 0; i < whole; i += kSums) add(original + i, restored + i);
  return {total(sums[0]), total(sums[1]), total(sums[2]),
          total(sums[3]), total(sums[4]), hn::ReduceMax(d, largest)};
}

}  // namespace
}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bitlathe {

HWY_EXPORT(sum_errors);

namespace {

/// Few enough values that float sums keep six digits.
constexpr std::size_t kRun = 2048;
/// Below this, a sum of squares may have lost terms to underflow.
constexpr double kTinySquares = 0x1p-100;

double ratio(double numerator, double denominator) {
  return numerator == 0 ? 0 : numerator / denominator;
}

double larger_or_nan(double a, double b) { return std::isnan(b) ? b : std::max(a, b); }

}  // namespace

void ErrorMeasures::add(std::span<const float> original, std::span<const float> restored) {
  if (original.size() != restored.size()) {
    fail(ErrorCode::ShapeMismatch, "cannot compare {} values with {}; the counts must be equal",
         original.size(), restored.size());
  }
  count_ += original.size();
  for (std::size_t start = 0; start < original.size(); start += kRun) {
    const std::size_t length = std::min(kRun, original.size() - start);
    const auto [x_l1, error_l1, x_squares, y_squares, error_squares, largest] =
        HWY_DYNAMIC_DISPATCH(sum_errors)(&original[start], &restored[start], length);
    const bool overflowed = !std::isfinite(x_squares + y_squares + error_squares);
    const bool underflowed =
        (x_l1 != 0 && x_squares < kTinySquares) || (error_l1 != 0 && error_squares < kTinySquares);
    // The cosine comes from a difference of these sums, which cancels if they are far apart.
    const bool lopsided = std::min(x_squares, y_squares) * 16 < std::max(x_squares, y_squares);
    if (overflowed || underflowed || lopsided) {
      add_in_double(original.subspan(start, length), restored.subspan(start, length));
      continue;
    }
    original_l1_ += x_l1;
    error_l1_ += error_l1;
    original_squares_ += x_squares;
    restored_squares_ += y_squares;
    error_squares_ += error_squares;
    max_error_ = std::max(max_error_, largest);
  }
}

void ErrorMeasures::add_in_double(std::span<const float> original,
                                  std::span<const float> restored) {
  for (std::size_t i = 0; i < original.size(); ++i) {
    const double x = original[i];
    const double y = restored[i];
    if ((std::isinf(x) && x == y) || (std::isnan(x) && std::isnan(y))) continue;
    const double error = std::abs(x - y);
    original_l1_ += std::abs(x);
    error_l1_ += error;
    original_squares_ += x * x;
    restored_squares_ += y * y;
    error_squares_ += error * error;
    max_error_ = larger_or_nan(max_error_, error);
  }
}

void ErrorMeasures::merge(const ErrorMeasures& other) noexcept {
  count_ += other.count_;
  clipped_ += other.clipped_;
  original_l1_ += other.original_l1_;
  error_l1_ += other.error_l1_;
  original_squares_ += other.original_squares_;
  restored_squares_ += other.restored_squares_;
  error_squares_ += other.error_squares_;
  max_error_ = larger_or_nan(max_error_, other.max_error_);
}

double ErrorMeasures::relative_l1_loss() const noexcept { return ratio(error_l1_, original_l1_); }

double ErrorMeasures::rmse() const noexcept {
  return std::sqrt(ratio(error_squares_, static_cast<double>(count_)));
}

double ErrorMeasures::relative_rmse() const noexcept {
  return std::sqrt(ratio(error_squares_, original_squares_));
}

double ErrorMeasures::snr_db() const noexcept { return -20 * std::log10(relative_rmse()); }

double ErrorMeasures::cosine() const noexcept {
  if (error_squares_ == 0) return 1;
  if (original_squares_ == 0 || restored_squares_ == 0) return 0;
  // The law of cosines, in the form that stays exact near 1.
  const double x = std::sqrt(original_squares_);
  const double y = std::sqrt(restored_squares_);
  return std::clamp(1 - (error_squares_ - (x - y) * (x - y)) / (2 * x * y), -1.0, 1.0);
}

double ErrorMeasures::share_clipped() const noexcept {
  return ratio(static_cast<double>(clipped_), static_cast<double>(count_));
}

std::ostream& operator<<(std::ostream& out, const ErrorMeasures& measures) {
  return out << "ErrorMeasures { count: " << measures.count() << ", l1_loss: " << measures.l1_loss()
             << ", rmse: " << measures.rmse() << ", snr_db: " << measures.snr_db()
             << ", max_error: " << measures.max_error() << ", cosine: " << measures.cosine()
             << ", share_clipped: " << measures.share_clipped() << " }";
}

}  // namespace bitlathe
#endif
