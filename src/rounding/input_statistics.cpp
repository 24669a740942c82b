#include "rounding/input_statistics.h"

#include <algorithm>
#include <cfloat>

#include "codecs/floats.h"
#include "rounding/hessian_access.h"

namespace bitlathe {

InputStatistics::InputStatistics(const MatrixShape& shape, bool with_hessians)
    : columns_(shape.columns), sums_(shape.groups * shape.columns) {
  constexpr std::size_t kWidestBand = 1536;
  for (std::size_t group = 0; with_hessians && group < shape.groups; ++group)
    hessians_.push_back(HessianAccess::banded(columns_, band_width(columns_, kWidestBand)));
}

void InputStatistics::add(std::span<const float> vectors, const Context& context) {
  const std::size_t width = sums_.size();
  for (std::size_t first = 0; first < vectors.size(); first += width) {
    const std::span<const float> vector = vectors.subspan(first, width);
    if (find_unencodable(vector, FLT_MAX)) continue;
    std::ranges::transform(sums_, vector, sums_.begin(), std::plus());
    ++count_;
  }
  std::vector<float> part;
  for (std::size_t group = 0; group < hessians_.size(); ++group) {
    part.clear();
    for (std::size_t first = group * columns_; first < vectors.size(); first += width)
      part.insert(part.end(), &vectors[first], &vectors[first] + columns_);
    hessians_[group].update(part, context);
  }
}

void InputStatistics::scale(std::span<const float> factors) {
  std::ranges::transform(sums_, factors, sums_.begin(), std::multiplies());
  for (std::size_t group = 0; group < hessians_.size(); ++group)
    HessianAccess::scale(hessians_[group], factors.subspan(group * columns_, columns_));
}

std::span<const Hessian> InputStatistics::hessians() const {
  const bool has_empty = std::ranges::count(hessians_, 0U, &Hessian::num_samples) != 0;
  return has_empty ? std::span<const Hessian>() : hessians_;
}

float InputStatistics::mean_loss(std::size_t group, std::span<const float> row,
                                 std::span<const float> rounded) const {
  double lost = 0;
  for (std::size_t i = 0; i < columns_; ++i)
    lost += (row[i] - rounded[i]) * sums_[group * columns_ + i];
  return static_cast<float>(lost / static_cast<double>(std::max<std::size_t>(count_, 1)));
}

}  // namespace bitlathe
