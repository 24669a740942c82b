#include "rounding/feedback_factor.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "core/parallel.h"
#include "rounding/blas.h"

namespace bitlathe {
namespace {

// Emphasized inputs grow by this share of themselves, in place of Damping::own.
constexpr double kEmphasisDamping = 0.01;
constexpr int kAttempts = 3;
constexpr std::size_t kRowsAtOnce = 128;

double share_for(Damping::Share share, Band band, const Hessian& hessian) {
  return share.least + share.per_column_per_sample * static_cast<double>(band.size) /
                           static_cast<double>(hessian.num_samples());
}

/// Of a diagonal entry, without its emphasized inputs.
double ordinary_part(const Hessian& hessian, std::size_t column) {
  const double whole = hessian.at(column, column);
  // The sums are floats, so a smaller difference would be noise.
  return std::max(whole - HessianAccess::emphasized(hessian, column), whole * 1e-6);
}

/// The share of a typical column's variance that is left once its neighbours are known: a Cholesky
/// pivot over the diagonal entry. A small window of columns costs next to nothing.
double unexplained_share(const Hessian& hessian, Band band, const Context& context) {
  constexpr std::size_t kWindow = 256;
  constexpr double kSlack = 1.01;
  const std::size_t n = std::min({band.size, kWindow, hessian.num_samples() / 2 + 1});
  std::vector<double> scales(n);
  std::vector<float> window(n * n);
  for (std::size_t i = 0; i < n; ++i) {
    scales[i] = 1 / std::sqrt(ordinary_part(hessian, i) + 1e-30);
    for (std::size_t j = 0; j <= i; ++j)
      window[i * n + j] = static_cast<float>(hessian.at(i, j) * scales[i] * scales[j]);
    window[i * n + i] = static_cast<float>(std::max(window[i * n + i], 1.0F) * kSlack);
  }
  if (!blas::invert_cholesky_factor(n, window.data(), context)) return 1;
  std::vector<double> pivots;
  for (std::size_t i = n * 3 / 4; i < n; ++i) {
    // By chance alone, each earlier column explains one sample's worth.
    const double chance = static_cast<double>(i) / static_cast<double>(hessian.num_samples());
    pivots.push_back(std::pow(window[i * n + i], -2) / (1 - chance));
  }
  std::ranges::sort(pivots);
  return std::min(pivots[pivots.size() / 2], 1.0);
}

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
                               const Context& context, const Damping& damping)
    : bands_(HessianAccess::bands(hessian)), upper_(hessian.columns() * bands_.front().size) {
  std::vector<double> diagonal(hessian.columns());
  for (std::size_t i = 0; i < diagonal.size(); ++i) diagonal[i] = hessian.at(i, i);
  for (const auto [first, size] : bands_) {
    for (const std::size_t column : order_columns(std::span(diagonal).subspan(first, size), order))
      columns_.push_back(first + column);
  }

  // Everything is measured in typical diagonal entries.
  for (std::size_t i = 0; i < diagonal.size(); ++i) diagonal[i] = ordinary_part(hessian, i);
  std::ranges::sort(diagonal);
  const double typical = std::max({diagonal[diagonal.size() / 2], diagonal.back() * 1e-7, 1e-30});
  const Band widest = bands_.front();
  Shares shares = {share_for(damping.own, widest, hessian), damping.typical};
  if (const double share = share_for(damping.unexplained, widest, hessian); share > 0)
    shares.typical += share * std::pow(unexplained_share(hessian, widest, context), 2);
  for (const Band band : bands_)
    quality_ = std::max(quality_, factorize(hessian, band, typical, shares, context));
  // Damping stands for inputs that take the place of some that were seen, and are not more of them.
  unit_ = typical / (1 + shares.typical) / static_cast<double>(hessian.num_samples());
}

FeedbackFactor::Quality FeedbackFactor::factorize(const Hessian& hessian, Band band, double typical,
                                                  Shares shares, const Context& context) {
  const std::size_t n = band.size;
  const std::span<float> upper = std::span(upper_).subspan(band.first * bands_.front().size, n * n);
  const std::span<const std::size_t> columns = std::span(columns_).subspan(band.first, n);

  // With the columns backwards and a = L L', U is the inverse of L, backwards.
  Quality quality = Quality::Full;
  for (int attempt = 0; attempt <= kAttempts; ++attempt) {
    const double boost = std::pow(10, attempt);
    quality = attempt == 0          ? Quality::Full
              : attempt < kAttempts ? Quality::Damped
                                    : Quality::Diagonal;
    const auto scale = quality == Quality::Diagonal ? 0 : static_cast<float>(1 / typical);
    parallel_for(context, n, kRowsAtOnce, [&](std::size_t begin, std::size_t end) {
      for (std::size_t i = begin; i < end; ++i) {
        const std::size_t column = columns[n - 1 - i];
        float* row = &upper[i * n];
        for (std::size_t j = 0; j < i; ++j) row[j] = hessian.at(column, columns[n - 1 - j]) * scale;
        const double whole = hessian.at(column, column) / typical;
        const double ordinary = ordinary_part(hessian, column) / typical;
        const double added = ordinary * shares.own + (whole - ordinary) * kEmphasisDamping;
        row[i] = static_cast<float>(whole + boost * added + shares.typical);
      }
    });
    if (blas::invert_cholesky_factor(n, upper.data(), context)) break;
  }
  std::ranges::reverse(upper);
  return quality;
}

}  // namespace bitlathe
