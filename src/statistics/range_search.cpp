#include "statistics/range_search.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <functional>
#include <ostream>

#include "bitlathe/quantize.h"
#include "codecs/ranges.h"
#include "codecs/scales.h"
#include "core/fail.h"
#include "core/text.h"

namespace bitlathe {
namespace {

// In the order of RangeMethod::Kind.
constexpr std::array<std::string_view, 5> kMethodNames = {"minmax", "percentile", "stddev",
                                                          "entropy", "mse"};

/// The cost of rounding to these ascending levels, which are measured in bins from the first edge.
using Cost = std::function<double(std::span<const double> levels)>;

/// Sums of three figures over the bins before each edge.
class RunningSums {
 public:
  using Sums = std::array<double, 3>;

  void add(const Sums& bin) {
    const Sums last = sums_.back();
    sums_.push_back({last[0] + bin[0], last[1] + bin[1], last[2] + bin[2]});
  }
  [[nodiscard]] Sums between(std::size_t first, std::size_t end) const {
    return {sums_[end][0] - sums_[first][0], sums_[end][1] - sums_[first][1],
            sums_[end][2] - sums_[first][2]};
  }

 private:
  std::vector<Sums> sums_ = {Sums{}};
};

/// The squared error, taking each bin's values as spread evenly over it.
class SquaredError {
 public:
  SquaredError(const Histogram& histogram, std::uint64_t zeros)
      : counts_(histogram.counts),
        zeros_(static_cast<double>(zeros)),
        zero_at_(-histogram.start / histogram.bin_width) {
    for (std::size_t bin = 0; bin < counts_.size(); ++bin) {
      const auto count = static_cast<double>(counts_[bin]);
      const double centre = static_cast<double>(bin) + 0.5;
      moments_.add({count, count * centre, count * (centre * centre + 1.0 / 12)});
    }
  }

  double operator()(std::span<const double> levels) const {
    const auto bins = static_cast<double>(counts_.size());
    double total = 0;
    double zero_gap = INFINITY;
    double from = 0;
    for (std::size_t i = 0; i < levels.size(); ++i) {
      const double border = i + 1 < levels.size() ? (levels[i] + levels[i + 1]) / 2 : bins;
      const double to = std::clamp(border, 0.0, bins);
      if (to > from) total += error_between(from, to, levels[i]);
      zero_gap = std::min(zero_gap, std::abs(levels[i] - zero_at_));
      from = to;
    }
    return total + zeros_ * zero_gap * zero_gap;
  }

 private:
  [[nodiscard]] double error_between(double from, double to, double level) const {
    const auto within_bin = [&](double x) {
      const auto bin = static_cast<std::size_t>(x);
      if (bin == counts_.size()) return 0.0;
      const double near = static_cast<double>(bin) - level;
      const double far = x - level;
      return static_cast<double>(counts_[bin]) * (far * far * far - near * near * near) / 3;
    };
    const auto [count, sum, squares] =
        moments_.between(static_cast<std::size_t>(from), static_cast<std::size_t>(to));
    return squares - 2 * level * sum + level * level * count + within_bin(to) - within_bin(from);
  }

  const std::vector<std::uint64_t>& counts_;
  double zeros_;
  double zero_at_;
  RunningSums moments_;
};

/// KL(P || Q), times the count. P is the histogram with what is clipped piled into the outermost
/// bins kept. Q spreads each level's count, without the clipped, evenly over its occupied bins. Q
/// is not scaled up to make good what it lost; if it were, keeping a single bin would cost nothing.
class Divergence {
 public:
  explicit Divergence(const Histogram& histogram) : bins_(histogram.counts.size()) {
    for (const std::uint64_t count : histogram.counts) {
      const auto mass = static_cast<double>(count);
      sums_.add({mass, count != 0 ? 1.0 : 0.0, times_log(mass, mass)});
    }
  }

  double operator()(std::span<const double> levels) const {
    const std::size_t last = levels.size() - 1;
    if (last == 0) return INFINITY;
    // The bins whose centres round to each level, with half a step past the outermost ones.
    const auto edge = [&](double x) {
      return static_cast<std::size_t>(std::clamp(x + 0.5, 0.0, static_cast<double>(bins_)));
    };
    const std::size_t begin = edge(levels[0] - (levels[1] - levels[0]) / 2);
    const std::size_t end = edge(levels[last] + (levels[last] - levels[last - 1]) / 2);
    if (end <= begin) return INFINITY;
    const double below = sums_.between(0, begin)[0];
    const double above = sums_.between(end, bins_)[0];
    double total = 0;
    for (std::size_t i = 0, from = begin; i <= last; ++i) {
      const std::size_t to = i < last ? edge((levels[i] + levels[i + 1]) / 2) : end;
      if (to == from) continue;
      const auto [mass, occupied, entropy] = sums_.between(from, to);
      // A level with nothing of its own counts as holding half a value.
      const double even = mass > 0 ? mass / occupied : 0.5 / static_cast<double>(to - from);
      total += entropy - times_log(mass, even);
      if (from == begin) total += piled(begin, below, even);
      if (to == end) total += piled(end - 1, above, even);
      from = to;
    }
    return total;
  }

 private:
  static double times_log(double weight, double x) { return weight > 0 ? weight * std::log(x) : 0; }

  /// What it adds to put `clipped` more values in a bin where Q is `even`.
  [[nodiscard]] double piled(std::size_t bin, double clipped, double even) const {
    const double own = sums_.between(bin, bin + 1)[0];
    return times_log(own + clipped, (own + clipped) / even) - times_log(own, own / even);
  }

  std::size_t bins_;
  RunningSums sums_;
};

/// One scale's worth of the scheme, whose levels follow the range smoothly.
Scheme searchable(const Scheme& scheme) {
  const Codec& codec = codec_of(scheme.dtype);
  if (codec.kind == CodecKind::Block) return {.dtype = DType::QInt8, .bits = code_bits(codec)};
  if (codec.scaled->scale_kind != ScaleKind::Float) return {DType::Fp4E2M1};
  return scheme;
}

/// Draws the ends of the range toward an anchor: both together, then one at a time.
class Search {
 public:
  Search(const Histogram& histogram, const SearchInput& input, Cost cost)
      : histogram_(histogram),
        extremes_(input.extremes),
        scheme_(searchable(input.scheme)),
        anchor_(scheme_.mapping == Mapping::Offset ? input.mean : 0),
        cost_(std::move(cost)) {}

  Range best() {
    consider(extremes_);
    const double low = std::max(anchor_ - extremes_.min, 0.0);
    const double high = std::max(extremes_.max - anchor_, 0.0);
    scan(std::max(low, high), [&](double reach) { return Range{at(-reach), at(reach)}; });
    if (scheme_.mapping == Mapping::Symmetric || low == 0 || high == 0) return best_;
    for (int round = 0; round < 3; ++round) {
      const Range before = best_;
      scan(high, [&](double reach) { return Range{best_.min, at(reach)}; });
      scan(low, [&](double reach) { return Range{at(-reach), best_.max}; });
      if (best_ == before) break;
    }
    return best_;
  }

 private:
  [[nodiscard]] float at(double from_anchor) const {
    return static_cast<float>(
        std::clamp<double>(anchor_ + from_anchor, extremes_.min, extremes_.max));
  }

  /// Tries reaches 4% apart, from `farthest` down to one bin, then 0.3% apart around the best.
  void scan(double farthest, const std::function<Range(double)>& range_of_reach) {
    constexpr int kPerOctave = 16;
    double centre = 0;
    double least = INFINITY;
    for (int step = 0; step < 16 * kPerOctave; ++step) {
      const double reach = farthest * std::exp2(-double(step) / kPerOctave);
      if (reach < histogram_.bin_width) break;
      if (const double cost = consider(range_of_reach(reach)); cost < least) {
        least = cost;
        centre = reach;
      }
    }
    for (int step = -kPerOctave; centre != 0 && step <= kPerOctave; ++step) {
      consider(range_of_reach(centre * std::exp2(-double(step) / (kPerOctave * kPerOctave))));
    }
  }

  double consider(Range range) {
    levels_.clear();
    for (const double level : levels_of(scheme_, choose_params({&range, 1}, scheme_))) {
      levels_.push_back((level - histogram_.start) / histogram_.bin_width);
    }
    const double cost = cost_(levels_);
    // Costs that differ by rounding alone leave the wider range in place.
    if (cost + 1e-9 * (1 + std::abs(cost)) < least_) {
      least_ = cost;
      best_ = range;
    }
    return cost;
  }

  const Histogram& histogram_;
  Range extremes_;
  Scheme scheme_;
  double anchor_;
  Cost cost_;
  std::vector<double> levels_;
  Range best_ = extremes_;
  double least_ = INFINITY;
};

Range search(const Histogram& histogram, const SearchInput& input, Cost cost) {
  input.scheme.validate();
  // Floats have no scale, so clipping gains them nothing.
  if (codec_of(input.scheme.dtype).kind == CodecKind::Float) return input.extremes;
  return Search(histogram, input, std::move(cost)).best();
}

bool has_parameter(const RangeMethod& method) {
  return method.kind == RangeMethod::Kind::Percentile || method.kind == RangeMethod::Kind::StdDev;
}

}  // namespace

Range least_squares_range(const Histogram& histogram, const SearchInput& input) {
  return search(histogram, input, SquaredError(histogram, input.zeros));
}

Range least_divergence_range(const Histogram& histogram, const SearchInput& input) {
  return search(histogram, input, Divergence(histogram));
}

void check_method(const RangeMethod& method) {
  const double parameter = method.parameter;
  if (method.kind == RangeMethod::Kind::Percentile && !(parameter >= 50 && parameter <= 100)) {
    fail(ErrorCode::InvalidArgument, "a range cannot end at percentile {}; use 50 to 100",
         parameter);
  }
  if (method.kind == RangeMethod::Kind::StdDev && !(parameter > 0 && parameter <= DBL_MAX)) {
    fail(ErrorCode::InvalidArgument,
         "a range cannot reach {} standard deviations; use a finite number above 0", parameter);
  }
}

RangeMethod RangeMethod::parse(std::string_view text) {
  const std::string lower = lower_case(text);
  const std::vector<std::string_view> words = split(lower, ':');
  for (RangeMethod method : {min_max(), percentile(), std_dev(), entropy(), mse()}) {
    if (words[0] != kMethodNames[std::size_t(method.kind)]) continue;
    if (words.size() == 1) return method;
    const auto parameter = parse_number<double>(words[1]);
    if (!parameter || words.size() != 2 || !has_parameter(method)) break;
    method.parameter = *parameter;
    check_method(method);
    return method;
  }
  fail(ErrorCode::InvalidArgument,
       "\"{}\" is not a range method; use minmax, percentile[:P], stddev[:K], entropy or mse",
       text);
}

std::string RangeMethod::name() const {
  const std::string_view word = kMethodNames.at(std::size_t(kind));
  return has_parameter(*this) ? fmt::format("{}:{}", word, parameter) : std::string(word);
}

std::ostream& operator<<(std::ostream& out, const RangeMethod& method) {
  return out << method.name();
}

}  // namespace bitlathe
