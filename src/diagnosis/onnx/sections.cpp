#include "diagnosis/onnx/sections.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "core/parallel.h"
#include "core/sizes.h"
#include "engine/overrides.h"
#include "report/fields.h"

namespace bitlathe::onnx {
namespace {

/// Each costs one load of the model.
constexpr std::size_t kMostSections = 64;

/// A node with weights, or a few in a deep model, and the nodes without any that follow.
struct Section {
  const NodeOutcome* first;
  ModelPart part;
  std::set<std::string> quantized = {};
};

std::vector<Section> sections_of(std::span<const NodeOutcome> nodes) {
  const auto has_weights = [](const NodeOutcome& node) { return node.weights != nullptr; };
  const std::size_t layers_each =
      divide_up(std::ranges::count_if(nodes, has_weights), kMostSections);
  std::vector<Section> sections;
  for (const NodeOutcome& node : nodes) {
    if (has_weights(node) && (sections.empty() || sections.back().part.tensors == layers_each))
      sections.push_back({&node, {node.step->node}});
    if (sections.empty()) continue;
    Section& section = sections.back();
    if (node.form != Form::Float) section.quantized.insert(node.step->node);
    if (!has_weights(node)) continue;
    section.part.tensors += 1;
    section.part.weights += node.own_weights();
    section.part.bytes += node.bytes;
    section.part.error.merge(node.error);
    section.part.loss += std::pow(node.error.relative_rmse(), 2);
  }
  return sections;
}

/// What keeping the section's nodes in float would add. Weights that several nodes share are stored
/// once in each form that any of them has.
std::size_t float_cost(const Section& section, std::span<const NodeOutcome> nodes) {
  struct Forms {
    bool is_changed = false;
    bool has_float = false;
    bool keeps_codes = false;
    std::size_t code_bytes = 0;
  };
  std::map<const TensorData*, Forms> forms;
  for (const NodeOutcome& node : nodes) {
    if (node.weights == nullptr) continue;
    Forms& it = forms[node.weights];
    const bool is_float = node.form == Form::Float;
    (is_float                                      ? it.has_float
     : section.quantized.contains(node.step->node) ? it.is_changed
                                                   : it.keeps_codes) = true;
    it.code_bytes += is_float ? 0 : node.bytes;
  }
  std::size_t added = 0;
  std::size_t freed = 0;
  for (const auto& [weights, it] : forms) {
    if (it.is_changed && !it.has_float) added += sizeof(float) * weights->num_elements();
    if (it.is_changed && !it.keeps_codes) freed += it.code_bytes;
  }
  return added - std::min(added, freed);
}

double squared(double error) { return std::isfinite(error) ? error * error : 0; }

void measure_alone(std::span<Section> sections, const ErrorWithout& error_without,
                   const Context& context) {
  for (std::size_t i = 0; i < sections.size(); ++i) {
    std::set<std::string> others;
    for (const Section& other : sections) {
      if (&other != &sections[i]) others.insert(other.quantized.begin(), other.quantized.end());
    }
    sections[i].part.loss = sections[i].quantized.empty() ? 0 : squared(error_without(others));
    report_progress(context, {"locating the loss", i + 1, sections.size()});
  }
}

std::vector<Suggestion> suggest(std::span<const Section> sections,
                                std::span<const NodeOutcome> nodes,
                                const ErrorWithout& error_without) {
  double loss = 0;
  for (const Section& section : sections) loss += section.part.loss;
  std::vector<Suggestion> suggestions;
  for (std::size_t i = 0; i < sections.size(); ++i) {
    Names names;
    for (const std::string& node : sections[i].quantized) names.push_back(literal_expression(node));
    const std::string_view format = names.size() == 1 ? "^{}$=f32" : "^({})$=f32";
    suggestions.push_back({fmt::format(fmt::runtime(format), fmt::join(names, "|")),
                           {i},
                           float_cost(sections[i], nodes),
                           sections[i].part.loss / loss});
  }
  suggestions = best_suggestions(std::move(suggestions));
  if (!error_without) return suggestions;
  // Errors add up only roughly, so each is tried for real.
  const double before = squared(error_without({}));
  for (Suggestion& it : suggestions)
    it.share_removed = 1 - squared(error_without(sections[it.members[0]].quantized)) / before;
  return best_suggestions(std::move(suggestions));
}

Table histogram_table(std::vector<Section> sections,
                      const std::map<std::string, InputValues>& inputs, const Context& context) {
  std::erase_if(sections, [](const Section& it) {
    return it.part.loss == 0 || it.first->form == Form::Float;
  });
  std::ranges::stable_sort(sections, std::greater(),
                           [](const Section& it) { return it.part.loss; });
  Table table{"histograms", "", {}};
  for (std::size_t i = 0; i < std::min(sections.size(), kHistogramsShown); ++i) {
    const NodeOutcome& node = *sections[i].first;
    const std::string& name = node.step->node;
    if (const auto input = inputs.find(name); input != inputs.end()) {
      table.rows.push_back(
          histogram_record(name, "inputs", "uint8", *input->second.values, input->second.kept));
      continue;
    }
    const CalibrationData weights(*node.weights, CalibrationOptions(), context);
    table.rows.push_back(histogram_record(name, "weights", dtype_name(node.dtype()), weights,
                                          {weights.min(), weights.max()}));
  }
  return table;
}

}  // namespace

void diagnose(std::span<const NodeOutcome> nodes, const std::map<std::string, InputValues>& inputs,
              const ErrorWithout& error_without, Advice advice, const Context& context,
              Report& report) {
  std::vector<Section> sections = sections_of(nodes);
  if (error_without) measure_alone(sections, error_without, context);
  const LossMeasure measure = error_without ? LossMeasure::OutputError : LossMeasure::WeightError;
  std::vector<ModelPart> parts(sections.size());
  std::ranges::transform(sections, parts.begin(), &Section::part);
  std::vector<Suggestion> suggestions;
  if (advice == Advice::Overrides) suggestions = suggest(sections, nodes, error_without);
  append(report.summary, diagnosis_fields(measure, advice));
  report.tables.insert(report.tables.end(),
                       {part_table("layers", parts, measure),
                        histogram_table(sections, inputs, context), suggestion_table(suggestions)});
}

}  // namespace bitlathe::onnx
