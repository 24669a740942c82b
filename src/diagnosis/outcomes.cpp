#include "diagnosis/outcomes.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "core/parallel.h"
#include "diagnosis/wider_types.h"
#include "engine/strips.h"
#include "files/stored/decoded.h"
#include "models/roles.h"
#include "report/fields.h"

namespace bitlathe {
namespace {

void add_to(ModelPart& part, const Outcome& outcome) {
  part.tensors += 1;
  part.weights += outcome.original.meta.numel();
  part.bytes += outcome.bytes;
  if (!outcome.is_lossy()) return;
  part.error.merge(outcome.error);
  part.loss += outcome.loss();
}

/// Norms and biases that were copied would only crowd the chart.
bool is_charted(const Outcome& outcome) {
  return outcome.is_lossy() || outcome.original.meta.shape().size() > 1;
}

/// In the order of the file, but by number where that has "10" before "2".
std::vector<ModelPart> by_layer(std::span<const Outcome> outcomes) {
  std::map<std::string_view, std::size_t> heads;
  std::map<std::tuple<std::size_t, std::size_t, std::string_view>, ModelPart> layers;
  for (const Outcome& outcome : outcomes) {
    if (!is_charted(outcome)) continue;
    const LayeredName name(outcome.original.name);
    const std::size_t head = heads.try_emplace(name.head, heads.size()).first->second;
    ModelPart& layer = layers[{head, name.number.size(), name.number}];
    layer.name = fmt::format("{}{}", name.head, name.number);
    add_to(layer, outcome);
  }
  std::vector<ModelPart> parts;
  parts.reserve(layers.size());
  for (auto& entry : layers) parts.push_back(std::move(entry.second));
  return parts;
}

/// A role is what has one name in every layer. Those that lost most come first.
std::vector<ModelPart> by_role(std::span<const Outcome> outcomes) {
  std::map<std::string, ModelPart> roles;
  for (const Outcome& outcome : outcomes) {
    if (!is_charted(outcome)) continue;
    const LayeredName name(outcome.original.name);
    add_to(roles[fmt::format("{}{}{}", name.head, name.number.empty() ? "" : "*", name.tail)],
           outcome);
  }
  std::vector<ModelPart> parts;
  for (auto& [name, role] : roles) parts.emplace_back(std::move(role)).name = name;
  std::ranges::stable_sort(parts, std::greater(), &ModelPart::loss);
  return parts;
}

CalibrationData statistics_of(const StoredTensor& tensor, const Context& context) {
  const StoredTensor values = as_f32(tensor);
  Strips strips;
  strips.add(values);
  CalibrationData statistics({.non_finite = NonFinite::Skip});
  std::vector<float> buffer;
  for (std::size_t i = 0; i < strips.size(); ++i) {
    throw_if_cancelled(context);
    statistics.update(read_strip(values, strips[i], buffer), context);
  }
  return statistics;
}

Table histogram_table(std::span<const Outcome> outcomes, const Context& context) {
  std::vector<const Outcome*> worst;
  for (const Outcome& outcome : outcomes) {
    if (outcome.is_lossy()) worst.push_back(&outcome);
  }
  std::ranges::stable_sort(worst, std::greater(), &Outcome::loss);
  worst.resize(std::min(worst.size(), kHistogramsShown));
  Table table{"histograms", "", {}};
  for (const Outcome* outcome : worst) {
    const CalibrationData values = statistics_of(outcome->original, context);
    const CalibrationData kept =
        outcome->written ? statistics_of(*outcome->written, context) : values;
    table.rows.push_back(histogram_record(outcome->original.name, "weights",
                                          dtype_name(outcome->dtype), values,
                                          {kept.min(), kept.max()}));
  }
  return table;
}

}  // namespace

bool Outcome::is_lossy() const {
  return error.max_error() > 0 && std::isfinite(error.relative_rmse());
}

// A product's output is off by about the share that its weights are, however many they are.
double Outcome::loss() const {
  return is_lossy() ? divergence.value_or(std::pow(error.relative_rmse(), 2)) : 0;
}

void diagnose(std::span<const Outcome> outcomes, Advice advice, const Context& context,
              Report& report) {
  const bool has_divergences =
      std::ranges::any_of(outcomes, [](const Outcome& it) { return it.divergence.has_value(); });
  const LossMeasure measure = has_divergences ? LossMeasure::Divergence : LossMeasure::WeightError;
  Table& tensors = *std::ranges::find(report.tables, "tensors", &Table::key);
  for (std::size_t i = 0; has_divergences && i < outcomes.size(); ++i)
    tensors.rows[i].push_back({"kl_divergence", "KL divergence", outcomes[i].loss()});

  std::vector<Suggestion> suggestions;
  if (advice == Advice::Overrides)
    suggestions = best_suggestions(suggest_wider_types(outcomes, context));
  append(report.summary, diagnosis_fields(measure, advice));
  report.tables.insert(report.tables.end(),
                       {part_table("layers", by_layer(outcomes), measure),
                        part_table("roles", by_role(outcomes), measure),
                        histogram_table(outcomes, context), suggestion_table(suggestions)});
}

}  // namespace bitlathe
