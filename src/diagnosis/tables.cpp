#include "diagnosis/tables.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "engine/overrides.h"
#include "report/fields.h"

namespace bitlathe {
namespace {

constexpr std::size_t kBars = 128;
/// A change that removes less is not worth a second run, however cheap it is.
constexpr double kWorthwhileShare = 0.05;

double share_of(double part, double whole) { return whole > 0 ? part / whole : 0; }

}  // namespace

Record diagnosis_fields(LossMeasure measure, Advice advice) {
  constexpr std::string_view kMeasures[] = {"relative_rmse", "kl_divergence", "output_error"};
  constexpr std::string_view kOptions[] = {"override", "size", "max_error"};
  return {text_field("loss_measure", "", kMeasures[static_cast<std::size_t>(measure)]),
          text_field("advice", "", kOptions[static_cast<std::size_t>(advice)])};
}

Table part_table(std::string key, std::span<const ModelPart> parts, LossMeasure measure) {
  double loss = 0;
  for (const ModelPart& part : parts) loss += part.loss;
  Table table{std::move(key), "", {}};
  for (const ModelPart& part : parts) {
    Record& row = table.rows.emplace_back(
        Record{text_field("name", "name", part.name),
               count_field("tensors", "tensors", part.tensors),
               bytes_field("bytes", "size", part.bytes),
               bits_per_weight_field(part.bytes, part.weights),
               {"relative_rmse", "weight error", part.error.relative_rmse(), Unit::Share}});
    if (measure == LossMeasure::Divergence)
      row.push_back({"kl_divergence", "KL divergence", part.loss});
    if (measure == LossMeasure::OutputError)
      row.push_back({"output_error", "output error", std::sqrt(part.loss), Unit::Share});
    row.push_back({"loss_share", "share of the loss", share_of(part.loss, loss), Unit::Share});
  }
  return table;
}

Record histogram_record(std::string_view name, std::string_view what, std::string_view type,
                        const CalibrationData& values, Range kept) {
  Histogram fine = values.histogram();
  // Bins have round widths, so the last ones lie beyond the values.
  while (fine.counts.size() > kBars && fine.counts.back() == 0) fine.counts.pop_back();
  const std::size_t bins = fine.counts.size();
  std::vector<std::int64_t> counts(std::min(kBars, bins));
  double outside = 0;
  for (std::size_t i = 0; i < bins; ++i) {
    counts[i * counts.size() / bins] += static_cast<std::int64_t>(fine.counts[i]);
    const double low = fine.start + static_cast<double>(i) * fine.bin_width;
    if (low > kept.max || low + fine.bin_width < kept.min)
      outside += static_cast<double>(fine.counts[i]);
  }
  return {text_field("name", "", name),
          text_field("values", "", what),
          text_field("type", "", type),
          {"start", "", fine.start},
          {"end", "", fine.start + static_cast<double>(bins) * fine.bin_width},
          {"kept_min", "", double{kept.min}},
          {"kept_max", "", double{kept.max}},
          {"share_outside", "", share_of(outside, static_cast<double>(values.num_samples())),
           Unit::Share},
          {"counts", "", std::move(counts)}};
}

std::vector<Suggestion> best_suggestions(std::vector<Suggestion> candidates) {
  std::erase_if(candidates, [](const Suggestion& it) {
    return !(it.share_removed > 0) || it.rule.size() > kLongestExpression;
  });
  if (candidates.empty()) return {};
  const double most = std::ranges::max(candidates, {}, &Suggestion::share_removed).share_removed;
  std::ranges::stable_sort(candidates, std::greater(), [](const Suggestion& it) {
    return it.share_removed / static_cast<double>(it.extra_bytes + 1);
  });
  std::vector<Suggestion> best;
  std::set<std::size_t> changed;
  for (Suggestion& candidate : candidates) {
    if (candidate.share_removed < std::min(kWorthwhileShare, most / 2) ||
        std::ranges::any_of(candidate.members, [&](std::size_t i) { return changed.contains(i); }))
      continue;
    changed.insert(candidate.members.begin(), candidate.members.end());
    best.push_back(std::move(candidate));
    if (best.size() == kSuggestionsShown) break;
  }
  return best;
}

Table suggestion_table(std::span<const Suggestion> suggestions) {
  Table table{"suggestions", "Overrides that would help most", {}};
  for (const Suggestion& it : suggestions) {
    table.rows.push_back({text_field("override", "--override", it.rule),
                          bytes_field("extra_bytes", "cost", it.extra_bytes),
                          {"share_removed", "loss removed", it.share_removed, Unit::Share}});
  }
  return table;
}

}  // namespace bitlathe
