#include "rounding/feedback_factor.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "core/parallel.h"
#include "rounding/blas.h"

namespace bitlathe {
namespace {

// Each diagonal entry grows by this share of itself, which weakens every correlation alike. A share
// of the mean would drown the many small columns in the few huge ones.
constexpr double kDamping = 0.05;
// Correlations seen in few samples are partly chance: this much more, times columns over samples.
constexpr double kSamplingDamping = 1;
// And this share of the typical entry, for columns that calibration saw little of.
constexpr double kFloor = 0.05;
constexpr int kAttempts = 3;
constexpr std::size_t kRowsAtOnce = 128;

std::vector<std::size_t> order_columns(std::span<const double> importance, const ActOrder& order) {
  std::vector<std::size_t> columns(importance.size());
  std::iota(columns.begin(), columns.end(), 0);
  std::size_t outer = columns.size();
  for (const std::size_t run : order.runs) {
    for (std::size_t first = 0; first < columns.size(); first += outer) {
      // So far, each outer run is still a stretch of neighbours.
      std::vector<std::pair<double, std::size_t>> starts;
      for (std::size_t start = columns[first]; start < columns[first] + outer; start += run) {
        const auto part = importance.subspan(start, run);
        starts.emplace_back(-std::accumulate(part.begin(), part.end(), 0.0), start);
      }
      std::ranges::sort(starts);
      for (std::size_t i = 0; i < outer; ++i) columns[first + i] = starts[i / run].second + i % run;
    }
    outer = run;
  }
  return columns;
}

}  // namespace

FeedbackFactor::FeedbackFactor(const Hessian& hessian, const ActOrder& order,
                               const Context& context, float plain_share)
    : bands_(HessianAccess::bands(hessian)), upper_(hessian.columns() * bands_.front().size) {
  std::vector<double> diagonal(hessian.columns());
  for (std::size_t i = 0; i < diagonal.size(); ++i) diagonal[i] = hessian.at(i, i);
  for (const auto [first, size] : bands_) {
    for (const std::size_t column : order_columns(std::span(diagonal).subspan(first, size), order))
      columns_.push_back(first + column);
  }

  // Everything is measured in typical diagonal entries.
  std::ranges::sort(diagonal);
  const double typical = std::max({diagonal[diagonal.size() / 2], diagonal.back() * 1e-7, 1e-30});
  for (const Band band : bands_)
    quality_ = std::max(quality_, factorize(hessian, band, typical, plain_share, context));
}

FeedbackFactor::Quality FeedbackFactor::factorize(const Hessian& hessian, Band band, double typical,
                                                  float plain_share, const Context& context) {
  const std::size_t n = band.size;
  const std::span<float> upper = std::span(upper_).subspan(band.first * bands_.front().size, n * n);
  const std::span<const std::size_t> columns = std::span(columns_).subspan(band.first, n);
  double damping = kDamping + kSamplingDamping * static_cast<double>(n) /
                                  static_cast<double>(hessian.num_samples());

  // With the columns backwards and a = L L', U is the inverse of L, backwards.
  Quality quality = Quality::Full;
  for (int attempt = 0; attempt <= kAttempts; ++attempt, damping *= 10) {
    quality = attempt == 0          ? Quality::Full
              : attempt < kAttempts ? Quality::Damped
                                    : Quality::Diagonal;
    const auto scale = quality == Quality::Diagonal ? 0 : static_cast<float>(1 / typical);
    parallel_for(context, n, kRowsAtOnce, [&](std::size_t begin, std::size_t end) {
      for (std::size_t i = begin; i < end; ++i) {
        const std::size_t column = columns[n - 1 - i];
        float* row = &upper[i * n];
        for (std::size_t j = 0; j < i; ++j) row[j] = hessian.at(column, columns[n - 1 - j]) * scale;
        row[i] = static_cast<float>(hessian.at(column, column) / typical * (1 + damping) + kFloor +
                                    plain_share);
      }
    });
    if (blas::invert_cholesky_factor(n, upper.data(), context)) break;
  }
  std::ranges::reverse(upper);
  return quality;
}

}  // namespace bitlathe
