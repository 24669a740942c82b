#include "diagnosis/onnx/node_report.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "bitlathe/quantize.h"
#include "report/fields.h"

namespace bitlathe::onnx {
namespace {

DType weight_type(Form form) {
  return form == Form::Float    ? DType::F32
         : form == Form::Half   ? DType::F16
         : form == Form::Blocks ? DType::QInt4
                                : DType::QInt8;
}

/// Against the bits that were asked for. If another node has the same weights in those bits, this
/// node's are a second copy.
std::size_t extra_bytes(const NodeOutcome& node, std::span<const NodeOutcome> nodes, Form wanted) {
  if (node.bytes == 0 || node.dtype() == weight_type(wanted)) return 0;
  const auto has_them_as_asked = [&](const NodeOutcome& other) {
    return other.weights == node.weights && other.dtype() == weight_type(wanted);
  };
  if (std::ranges::any_of(nodes, has_them_as_asked)) return node.bytes;
  const std::size_t asked =
      TensorMeta::from_shape({node.own_weights()}, weight_type(wanted)).byte_size();
  return node.bytes - std::min(node.bytes, asked);
}

Table form_table(std::span<const NodeOutcome> nodes, Form wanted) {
  struct Total {
    std::size_t nodes = 0;
    std::size_t extra_bytes = 0;
  };
  std::map<std::pair<Form, std::string_view>, Total> totals;
  for (const NodeOutcome& node : nodes) {
    if (node.form == Form::Float) continue;
    Total& total = totals[{node.form, node.reason}];
    total.nodes += 1;
    total.extra_bytes += extra_bytes(node, nodes, wanted);
  }
  Table table{"forms", "Quantized", {}};
  for (const auto& [key, total] : totals) {
    table.rows.push_back({text_field("form", "form", form_name(key.first)),
                          count_field("nodes", "nodes", total.nodes),
                          bytes_field("extra_bytes", "cost", total.extra_bytes),
                          text_field("reason", "why", key.second)});
  }
  return table;
}

}  // namespace

DType NodeOutcome::dtype() const { return weight_type(form); }

std::vector<NodeOutcome> node_outcomes(const Model& model, const Placement& placement,
                                       const LayerWeights& weights, const Culprits& culprits,
                                       const Context& context) {
  std::vector<NodeOutcome> nodes;
  std::set<std::pair<const TensorData*, DType>> stored;
  for (const Step& step : placement.steps) {
    if (step.passes_codes) continue;
    NodeOutcome& node = nodes.emplace_back(NodeOutcome{&step, step.form, step.reason});
    if (const auto it = culprits.find(step.node); it != culprits.end()) {
      node.form = Form::Float;
      node.reason =
          fmt::format("quantizing it alone gives an output error of {:.2f}%", 100 * it->second);
    }
    if (!step.layer) continue;
    node.weights = model.floats(step.layer->weight);
    if (node.form == Form::Float || node.form == Form::Half) {
      node.bytes = node.weights->num_elements() * block_bytes(node.dtype());
    } else {
      const RoundedWeights& rounded = *weights.at(step.node);
      node.bytes = rounded.codes->data.as_bytes().size() + rounded.scales.as_bytes().size();
      node.error = rounded.error;
    }
    if (node.form == Form::Half)
      node.error = measure_error(*node.weights, node.weights->convert_dtype(DType::F16), context);
    if (!stored.emplace(node.weights, node.dtype()).second) node.bytes = 0;
  }
  return nodes;
}

Form prevailing_form(std::span<const NodeOutcome> nodes, Form wanted) {
  std::map<Form, std::size_t> weights;
  for (const NodeOutcome& node : nodes) {
    if (node.weights != nullptr) weights[node.form] += node.own_weights();
  }
  if (weights.contains(wanted) || weights.empty()) return wanted;
  return std::ranges::max_element(weights, {}, [](const auto& it) { return it.second; })->first;
}

void report_nodes(std::span<const NodeOutcome> nodes, Form wanted, DType source_type,
                  bool is_dry_run, Report& report) {
  Table all{"nodes", is_dry_run ? "Plan" : "", {}};
  Table in_float{"in_float", "Kept in float", {}};
  Table tensors{"tensors", "", {}};
  TypeTotals totals;
  for (const NodeOutcome& node : nodes) {
    const Field name = text_field("name", "node", node.step->node);
    const Field op = text_field("op", "operator", node.step->op);
    const Field reason = text_field("reason", "why", node.reason);
    all.rows.push_back({name, op, text_field("form", "form", form_name(node.form)), reason});
    if (node.form == Form::Float) {
      in_float.rows.push_back(
          {name, op, bytes_field("extra_bytes", "cost", extra_bytes(node, nodes, wanted)), reason});
    }
    if (node.bytes == 0) continue;
    totals.add(node.dtype(), node.own_weights(), node.bytes);
    Record& row = tensors.rows.emplace_back(tensor_fields(
        node.step->layer->weight, node.weights->shape(), source_type, node.dtype(), node.bytes));
    row.push_back(text_field("node", "node", node.step->node));
    append(row, error_fields(node.error));
  }
  append(report.summary, {count_field("weights", "weights", totals.weights()),
                          bits_per_weight_field(totals.bytes(), totals.weights())});
  report.tables.insert(report.tables.end(),
                       {all, tensors, totals.table(), form_table(nodes, wanted), in_float});
}

}  // namespace bitlathe::onnx
