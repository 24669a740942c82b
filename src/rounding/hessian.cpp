#include "rounding/hessian.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "codecs/floats.h"
#include "rounding/blas.h"

namespace bitlathe {
namespace {

// Larger inputs are as good as infinite: sums of their squares would overflow.
constexpr float kLargestInput = 1e12F;
// A row's sum of squares is held to this many times the median of its batch.
constexpr double kLongestRow = 16;

}  // namespace

Hessian::Hessian(std::size_t columns, Keep keep)
    : squares_(columns), products_(keep == Keep::AllProducts ? columns * columns : 0) {}

void Hessian::add(std::span<float> rows) {
  const std::size_t width = columns();
  std::vector<double> energies;
  for (std::size_t first = 0; first < rows.size(); first += width) {
    const std::span<const float> row = rows.subspan(first, width);
    if (find_unencodable(row, kLargestInput)) {
      ++skipped_;
      continue;
    }
    for (std::size_t i = 0; i < width; ++i) squares_[i] += double{row[i]} * row[i];
    if (first != energies.size() * width) std::ranges::copy(row, &rows[energies.size() * width]);
    energies.push_back(std::transform_reduce(row.begin(), row.end(), row.begin(), 0.0F));
  }
  samples_ += energies.size();
  if (products_.empty() || energies.empty()) return;

  std::vector<double> sorted = energies;
  const auto median = sorted.begin() + static_cast<std::ptrdiff_t>((sorted.size() - 1) / 2);
  std::ranges::nth_element(sorted, median);
  const double most = kLongestRow * *median;
  for (std::size_t row = 0; row < energies.size(); ++row) {
    if (energies[row] <= most || most == 0) continue;
    const auto factor = static_cast<float>(std::sqrt(most / energies[row]));
    for (float& value : rows.subspan(row * width, width)) value *= factor;
  }
  blas::add_gram(width, energies.size(), {rows.data(), width}, products_.data());
}

}  // namespace bitlathe
