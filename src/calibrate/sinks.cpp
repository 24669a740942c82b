#include "calibrate/sinks.h"

#include <algorithm>

#include "rounding/outliers.h"

namespace bitlathe {
namespace {

// A huge input counts for this share of its energy.
constexpr double kHugeShare = 0.25;
// At attention's values, the sinks together count this many times as much as all the tokens.
constexpr double kSinkShare = 2;
// In median inputs. More would gain nothing, and cost the sums their precision.
constexpr double kMostEnergy = 1e6;

}  // namespace

std::vector<bool> find_sinks(const LayerRunner& runner, std::size_t run, std::size_t tokens) {
  std::vector<bool> sinks(tokens);
  if (runner.stage() == 0) return sinks;
  const State state = runner.state(run);
  for (const Stage::Floats& part : runner.graph().stages()[runner.stage() - 1].floats) {
    if (part.rows != tokens) continue;
    const std::vector<double> energies = relative_energies(
        as_floats(state).subspan(part.first, tokens * part.columns), part.columns);
    for (std::size_t i = 0; i < tokens; ++i) sinks[i] = sinks[i] || energies[i] > kOutlierEnergy;
  }
  return sinks;
}

std::vector<InputWeight> weigh_inputs(std::span<const float> inputs, std::size_t width,
                                      const std::vector<bool>& sinks) {
  const std::vector<double> energies = relative_energies(inputs, width);
  const auto sink_count = static_cast<double>(std::ranges::count(sinks, true));
  std::vector<InputWeight> weights(energies.size());
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (energies[i] == 0) continue;
    const double wanted = !sinks.empty() && sinks[i]
                              ? kSinkShare * static_cast<double>(sinks.size()) / sink_count
                              : kHugeShare;
    const double ordinary = std::min(1.0, kOutlierEnergy / energies[i]);
    const double extra = std::min(wanted, kMostEnergy / energies[i]) - ordinary;
    weights[i] = {static_cast<float>(ordinary), static_cast<float>(std::max(extra, 0.0))};
  }
  return weights;
}

}  // namespace bitlathe
