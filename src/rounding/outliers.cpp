#include "rounding/outliers.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace bitlathe {

std::vector<double> relative_energies(std::span<const float> rows, std::size_t width) {
  std::vector<double> energies;
  for (; !rows.empty(); rows = rows.subspan(width)) {
    const float energy = std::transform_reduce(rows.data(), rows.data() + width, rows.data(), 0.0F);
    energies.push_back(std::isfinite(energy) ? energy : 0);
  }
  if (energies.empty()) return energies;
  std::vector<double> sorted = energies;
  const auto median = sorted.begin() + static_cast<std::ptrdiff_t>((sorted.size() - 1) / 2);
  std::ranges::nth_element(sorted, median);
  for (double& energy : energies) energy = *median > 0 ? energy / *median : 0;
  return energies;
}

}  // namespace bitlathe
