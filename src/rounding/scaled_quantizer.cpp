#include "rounding/scaled_quantizer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "codecs/scales.h"
#include "core/fail.h"
#include "rounding/error_feedback.h"

namespace bitlathe {
namespace {

/// What the two ends of a range are multiplied by. The first trial changes nothing.
std::vector<Range> range_trials(const ScaleRule& rule) {
  const ScaledFormat& format = scaled_format_of(rule.scheme);
  std::vector<Range> trials = {{1, 1}};
  const auto add = [&](float first, float step, int count) {
    for (int i = 0; i < count; ++i) {
      const float factor = first + step * static_cast<float>(i);
      trials.push_back({factor, factor});
    }
  };
  // With 8 bits a search gains next to nothing.
  if (format.bits > 4) return trials;
  if (format.scale_kind == ScaleKind::PowerOfTwo) {
    add(0.5F, 1.5F, 2);
  } else if (format.scale_kind == ScaleKind::Fp8) {
    // Past 1.5, the largest value falls on the level 4 in place of 6.
    add(0.85F, 0.07F, 12);
  } else if (rule.scheme.mapping == Mapping::Symmetric) {
    add(0.61F, 0.025F, 20);
  } else {
    for (const float low : {0.7F, 0.8F, 0.88F, 0.95F, 1.02F}) {
      for (const float high : {0.7F, 0.8F, 0.88F, 0.95F, 1.02F}) trials.push_back({low, high});
    }
  }
  return trials;
}

/// `step` is 0 where levels are not evenly spaced.
float expected_loss(const ColumnCosts& costs, std::size_t first_column,
                    std::span<const float> values, const float* restored, float step) {
  // A value that has drifted lies anywhere between two levels, unless it is clipped.
  const float anywhere = step * step / 12;
  const float clipped_from = step * step / 4;
  // Separate sums, so that the compiler may use vectors.
  std::array<float, 8> sums = {};
  const auto loss_at = [&](std::size_t i) {
    const float actual = (values[i] - restored[i]) * (values[i] - restored[i]);
    const float drifted = actual >= clipped_from ? actual : anywhere;
    return costs.weights[first_column + i] *
           (drifted + costs.steadiness[first_column + i] * (actual - drifted));
  };
  std::size_t i = 0;
  for (; i + sums.size() <= values.size(); i += sums.size()) {
    for (std::size_t lane = 0; lane < sums.size(); ++lane) sums[lane] += loss_at(i + lane);
  }
  float total = 0;
  for (; i < values.size(); ++i) total += loss_at(i);
  for (const float sum : sums) total += sum;
  return total;
}

}  // namespace

ColumnCosts::ColumnCosts(const FeedbackFactor& factor) : ColumnCosts(factor.size()) {
  // The variance of what is fed back into each position, over that of one rounding.
  std::vector<float> drifts(factor.size());
  for (std::size_t j = 0; j < factor.size(); ++j) {
    const float* row = factor.at(j, j);
    const float weight = 1 / (*row * *row);
    const Band band = factor.band(j);
    for (std::size_t k = j + 1; k < band.first + band.size; ++k)
      drifts[k] += row[k - j] * row[k - j] * weight;
    weights[factor.column(j)] = weight;
    // The squared error has a period of one step, and Gaussian drift damps its first harmonic so.
    constexpr auto kDecay = static_cast<float>(std::numbers::pi * std::numbers::pi / 6);
    steadiness[factor.column(j)] = std::exp(-kDecay * drifts[j]);
  }
}

QuantizationParams search_scales(const ScaleRule& rule, const ColumnCosts& costs,
                                 std::span<const float> rows) {
  const std::size_t columns = costs.weights.size();
  const ScaledFormat& format = scaled_format_of(rule.scheme);
  const ScaleLayout layout({rows.size() / columns, columns}, rule.scheme.granularity);
  const Tile tile = {0, rows.size()};
  Extremes extremes;
  find_tile_ranges(layout, tile, rows.data(), extremes);
  std::vector<Range> ranges;
  extremes.read(ranges);
  const std::size_t group = rows.size() / ranges.size();
  QuantizationParams best = rule.choose(ranges, columns / group);
  const std::vector<Range> trials = range_trials(rule);
  if (trials.size() == 1) return best;

  // The lowest code gives the negative side one more step.
  const auto highest = static_cast<float>(format.highest);
  const float low_share = rule.uses_lowest_code ? (highest + 0.5F) / (highest + 1.5F) : 1;
  std::vector<float> least(ranges.size(), std::numeric_limits<float>::infinity());
  std::vector<std::uint8_t> codes(rows.size());
  std::vector<float> restored(rows.size());
  for (const Range trial : trials) {
    for (std::size_t i = 0; i < ranges.size(); ++i) {
      constexpr float kMost = std::numeric_limits<float>::max();
      ranges[i] = {std::max(extremes[i].min * low_share * trial.min, -kMost),
                   std::min(extremes[i].max * trial.max, kMost)};
    }
    const QuantizationParams params = rule.choose(ranges, columns / group);
    const ScaleWindow window = {format, layout, params};
    if (!window.encode(tile, rows.data(), rule.code_rule(), codes.data())) break;
    window.decode(tile, codes.data(), restored.data());
    for (std::size_t i = 0; i < ranges.size(); ++i) {
      const float loss =
          expected_loss(costs, i * group % columns, rows.subspan(i * group, group),
                        &restored[i * group], format.is_integer() ? params.scales[i] : 0);
      if (!(loss < least[i])) continue;
      least[i] = loss;
      best.scales[i] = params.scales[i];
      if (!best.zero_points.empty()) best.zero_points[i] = params.zero_points[i];
    }
  }
  return best;
}

void round_to_scales(const ScaleRule& rule, const FeedbackFactor& factor, const ScaleWindow& scales,
                     Tile panel, const float* rows, std::byte* out) {
  const Scheme& scheme = rule.scheme;
  const QuantizationParams& params = scales.params;
  const std::size_t columns = factor.size();
  const std::size_t count = panel.count / columns;
  // One column of the panel is encoded as a vector with parameters for each value.
  const ScaleLayout each_its_own({count}, Granularity::per_channel());
  QuantizationParams of_column = ScaleChooser(scheme).blank(count);
  of_column.scale_divisor = params.scale_divisor;
  const ScaleWindow window = {scaled_format_of(scheme), each_its_own, of_column};
  const CodeRule code_rule = rule.code_rule();
  const auto scale_at = [&](std::size_t element) {
    return scales.layout.scales_of({element, 1}).first;
  };
  std::array<std::size_t, kPanelRows> row_scales;
  for (std::size_t row = 0; row < count; ++row)
    row_scales[row] = scale_at(panel.begin + row * columns);

  std::vector<std::uint8_t> codes(panel.count);
  const auto round_column = [&](std::size_t position, const float* values, float* errors) {
    const std::size_t column = factor.column(position);
    const std::size_t column_scale = scale_at(column);
    for (std::size_t row = 0; row < count; ++row) {
      const std::size_t scale = row_scales[row] + column_scale;
      of_column.scales[row] = params.scales[scale];
      if (!params.zero_points.empty()) of_column.zero_points[row] = params.zero_points[scale];
      if (!params.offsets.empty()) of_column.offsets[row] = params.offsets[scale];
    }
    std::array<std::uint8_t, kPanelRows> chosen;
    if (!window.encode({0, count}, values, code_rule, chosen.data()))
      fail(ErrorCode::OutOfRange, "error feedback overflows on weights this large; leave it out");
    window.decode({0, count}, chosen.data(), errors);
    for (std::size_t row = 0; row < count; ++row) {
      codes[row * columns + column] = chosen[row];
      errors[row] = (values[row] - errors[row]) / *factor.at(position, position);
    }
  };
  round_panel(factor, {rows, columns}, count, {1, round_column});
  pack_tile(codec_of(scheme.dtype), columns, panel, codes.data(), out);
}

}  // namespace bitlathe
