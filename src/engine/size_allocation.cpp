#include "engine/size_allocation.h"

#include <algorithm>
#include <cstdint>
#include <limits>

#include "core/sizes.h"

#include "core/fail.h"
#include "core/memory.h"

namespace bitlathe {
namespace {

// The table has a byte for each item and step.
constexpr std::size_t kTableBytes = std::size_t{1} << 23;

using Items = std::span<const std::vector<SizedOption>>;

std::size_t least_bytes(const std::vector<SizedOption>& options) {
  return std::ranges::min(options, {}, &SizedOption::bytes).bytes;
}

/// Exact, but for sizes being rounded up to whole steps. `spare` is beyond the smallest options.
std::vector<std::size_t> choose_in_steps(Items items, std::size_t spare) {
  const std::size_t step = std::max<std::size_t>(
      divide_up(spare, std::max<std::size_t>(kTableBytes / (items.size() + 16), 1)), 1);
  const std::size_t steps = spare / step + 1;
  const auto steps_of = [&](std::size_t item, std::size_t option) {
    return divide_up(items[item][option].bytes - least_bytes(items[item]), step);
  };
  // The least cost of the items so far within each number of steps, and the options that gave it.
  std::vector<double> least(steps, 0);
  std::vector<std::uint8_t> taken(items.size() * steps);
  for (std::size_t item = 0; item < items.size(); ++item) {
    std::vector<double> next(steps, std::numeric_limits<double>::infinity());
    for (std::size_t option = 0; option < items[item].size(); ++option) {
      const std::size_t needed = steps_of(item, option);
      for (std::size_t room = needed; room < steps; ++room) {
        const double cost = least[room - needed] + items[item][option].cost;
        if (cost >= next[room]) continue;
        next[room] = cost;
        taken[item * steps + room] = static_cast<std::uint8_t>(option);
      }
    }
    least = std::move(next);
  }
  std::vector<std::size_t> choices(items.size());
  for (std::size_t item = items.size(), room = steps - 1; item-- > 0;) {
    choices[item] = taken[item * steps + room];
    room -= steps_of(item, choices[item]);
  }
  return choices;
}

/// Spends what the rounding to steps left over, the largest gain first.
void spend_the_rest(Items items, std::size_t budget, std::vector<std::size_t>& choices) {
  for (std::size_t item = 0; item < items.size(); ++item)
    budget -= items[item][choices[item]].bytes;
  while (true) {
    double best_gain = 0;
    std::pair<std::size_t, std::size_t> best;
    for (std::size_t item = 0; item < items.size(); ++item) {
      const SizedOption& now = items[item][choices[item]];
      for (std::size_t option = 0; option < items[item].size(); ++option) {
        const SizedOption& other = items[item][option];
        if (other.bytes > now.bytes + budget || now.cost - other.cost <= best_gain) continue;
        best_gain = now.cost - other.cost;
        best = {item, option};
      }
    }
    if (best_gain == 0) return;
    const auto [item, option] = best;
    budget = budget + items[item][choices[item]].bytes - items[item][option].bytes;
    choices[item] = option;
  }
}

}  // namespace

std::size_t count_weights(std::span<const StoredTensor> tensors) {
  std::size_t weights = 0;
  for (const StoredTensor& tensor : tensors) weights += tensor.meta.numel();
  return weights;
}

std::size_t parse_size(std::string_view size, std::size_t weights) {
  const Quantity quantity = parse_quantity(size, "the size");
  if (quantity.unit != "bpw") return parse_bytes(size, "the size");
  return static_cast<std::size_t>(
      std::min(quantity.number * static_cast<double>(weights) / 8, 0x1p60));
}

void require_size(std::string_view size, std::size_t smallest, std::size_t weights) {
  if (smallest <= parse_size(size, weights)) return;
  fail(ErrorCode::OutOfRange,
       "this model cannot be made as small as {}; the smallest possible size is {} ({} bytes, "
       "{:.3f}bpw)",
       size, megabytes(smallest), smallest,
       8 * static_cast<double>(smallest) / static_cast<double>(weights) + 0.0005);
}

std::vector<std::size_t> choose_within(Items items, std::size_t budget) {
  std::size_t least = 0;
  std::size_t most = 0;
  for (const std::vector<SizedOption>& options : items) {
    least += least_bytes(options);
    most += std::ranges::max(options, {}, &SizedOption::bytes).bytes;
  }
  std::vector<std::size_t> choices = choose_in_steps(items, std::min(budget, most) - least);
  spend_the_rest(items, budget, choices);
  return choices;
}

}  // namespace bitlathe
