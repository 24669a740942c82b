// A stretch of layers does at least about as much harm as any layer in it. So splitting the most
// harmful stretch again and again brings up the layers in order of harm.
#include "bitlathe/culprits.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/parallel.h"

namespace bitlathe {
namespace {

/// Each trial runs the whole model, so a fixed number of them keeps the time linear in its size.
constexpr std::size_t kRankingTrials = 96;
constexpr std::size_t kFirstStretches = 16;
constexpr std::size_t kStretchesInEach = 4;
/// Tries to quantize a layer after all.
constexpr std::size_t kSecondChances = 16;

/// Gives layers in order of harm, and measures no more than that needs.
class HarmRanking {
 public:
  HarmRanking(const CulpritTrials& trials, const Context& context)
      : trials_(trials), context_(context) {
    split({0, 0, trials.layers}, kFirstStretches);
  }

  Culprit next() {
    while (true) {
      const bool may_split = made_ < kRankingTrials;
      const auto harm = [&](const Stretch& it) { return may_split ? it.error : it.share(); };
      const auto worst = std::ranges::max_element(stretches_, {}, harm);
      const Stretch stretch = *worst;
      stretches_.erase(worst);
      if (stretch.size > 1 && may_split) {
        split(stretch, kStretchesInEach);
        continue;
      }
      if (const std::size_t rest = stretch.size - 1; rest != 0)
        stretches_.push_back({stretch.share() * std::sqrt(rest), stretch.first + 1, rest});
      return {stretch.first, stretch.share()};
    }
  }

 private:
  struct Stretch {
    double error;
    std::size_t first;
    std::size_t size;

    /// Squared errors add up.
    [[nodiscard]] double share() const { return error / std::sqrt(size); }
  };

  void split(const Stretch& whole, std::size_t parts) {
    for (std::size_t i = 0; i < parts; ++i) {
      const std::size_t begin = i * whole.size / parts;
      CulpritTrials::Layers layers((i + 1) * whole.size / parts - begin);
      if (layers.empty()) continue;
      std::iota(layers.begin(), layers.end(), whole.first + begin);
      const double error = trials_.error_of(layers);
      stretches_.push_back({std::isnan(error) ? INFINITY : error, layers.front(), layers.size()});
      report_progress(context_,
                      {"ranking layers", std::min(++made_, kRankingTrials), kRankingTrials});
    }
  }

  const CulpritTrials& trials_;
  const Context& context_;
  std::vector<Stretch> stretches_;
  std::size_t made_ = 0;
};

}  // namespace

std::vector<Culprit> find_culprits(const CulpritTrials& trials, const Context& context) {
  HarmRanking ranking(trials, context);
  std::vector<Culprit> culprits;
  const auto is_enough = [&](std::size_t count, std::size_t but = SIZE_MAX) {
    throw_if_cancelled(context);
    CulpritTrials::Layers spared;
    for (std::size_t i = 0; i < count; ++i) {
      if (i == culprits.size()) culprits.push_back(ranking.next());
      if (i != but) spared.push_back(culprits[i].layer);
    }
    return spared.size() == trials.layers || trials.is_met(spared);
  };

  // The count doubles until it is enough, and then the gap is halved.
  std::size_t too_few = 0;
  std::size_t enough = std::min<std::size_t>(1, trials.layers);
  while (!is_enough(enough)) too_few = std::exchange(enough, std::min(2 * enough, trials.layers));
  while (enough - too_few > 1) {
    const std::size_t middle = (too_few + enough) / 2;
    (is_enough(middle) ? enough : too_few) = middle;
  }
  culprits.resize(enough);

  // The last one may have left room for some before it.
  for (std::size_t back = 2; back <= std::min(enough, kSecondChances); ++back) {
    const std::size_t i = enough - back;
    if (is_enough(culprits.size(), i)) culprits.erase(culprits.begin() + std::ptrdiff_t(i));
  }
  return culprits;
}

double error_to_aim_at(double limit, std::size_t samples) {
  // Two standard errors, if the error of one sample varies by 30%.
  constexpr double kMargin = 0.6;
  return limit / (1 + kMargin / std::sqrt(std::max<std::size_t>(samples, 1)));
}

}  // namespace bitlathe
