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
                               const Context& context, float plain_share) {
  const std::size_t n = hessian.columns();
  std::vector<double> diagonal(n);
  for (std::size_t i = 0; i < n; ++i) diagonal[i] = hessian.at(i, i);
  columns_ = order_columns(diagonal, order);

  // Everything is measured in typical diagonal entries.
  std::vector<double> sorted = diagonal;
  std::ranges::sort(sorted);
  const double typical = std::max({sorted[n / 2], sorted.back() * 1e-7, 1e-30});
  double damping = kDamping + kSamplingDamping * static_cast<double>(n) /
                                  static_cast<double>(hessian.num_samples());

  // With the columns backwards and a = L L', U is the inverse of L, backwards.
  upper_.resize(n * n);
  for (int attempt = 0; attempt <= kAttempts; ++attempt, damping *= 10) {
    quality_ = attempt == 0          ? Quality::Full
               : attempt < kAttempts ? Quality::Damped
                                     : Quality::Diagonal;
    const auto scale = quality_ == Quality::Diagonal ? 0 : static_cast<float>(1 / typical);
    parallel_for(context, n, kRowsAtOnce, [&](std::size_t begin, std::size_t end) {
      for (std::size_t i = begin; i < end; ++i) {
        const std::size_t column = columns_[n - 1 - i];
        float* row = &upper_[i * n];
        for (std::size_t j = 0; j < i; ++j)
          row[j] = hessian.at(column, columns_[n - 1 - j]) * scale;
        row[i] =
            static_cast<float>(diagonal[column] / typical * (1 + damping) + kFloor + plain_share);
      }
    });
    if (blas::invert_cholesky_factor(n, upper_.data(), context)) break;
  }
  std::ranges::reverse(upper_);
}

}  // namespace bitlathe
