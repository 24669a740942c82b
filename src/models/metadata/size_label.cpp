#include "models/metadata/size_label.h"

#include <fmt/format.h>

#include <algorithm>
#include <string>

#include "models/roles.h"

namespace bitlathe {
namespace {

/// With at least two digits.
std::string short_count(double count) {
  constexpr std::string_view kUnits = "KMBT";
  std::size_t unit = 0;
  count /= 1000;
  for (; count > 1000 && unit + 1 < kUnits.size(); ++unit) count /= 1000;
  const int decimals = count <= 0.5 ? 2 : count < 9.5 ? 1 : 0;
  return fmt::format("{:.{}f}{}", count, decimals, kUnits[unit]);
}

}  // namespace

void describe_size(GgufModel& model) {
  double weights = 0;
  std::size_t experts = 0;
  for (const StoredTensor& tensor : model.tensors) {
    const Shape& shape = tensor.meta.shape();
    const bool is_stack = GgufRoles::is_expert_stack(tensor.name);
    double count = 1;
    for (std::size_t axis = is_stack ? 1 : 0; axis < shape.size(); ++axis) {
      count *= static_cast<double>(shape[axis]);
    }
    weights += count;
    if (is_stack) experts = std::max(experts, shape.at(0));
  }
  model.metadata.set("general.size_label",
                     (experts == 0 ? "" : fmt::format("{}x", experts)) + short_count(weights));
}

}  // namespace bitlathe
