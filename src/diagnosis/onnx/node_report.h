// What became of each node of an ONNX model.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "bitlathe/report.h"
#include "models/onnx/rewrite.h"

namespace bitlathe::onnx {

/// The nodes that the guard keeps in float, each with the output error when it alone is quantized.
using Culprits = std::map<std::string, double>;

struct NodeOutcome {
  const Step* step;
  /// These differ from the step's where the guard kept it in float.
  Form form;
  std::string reason;
  /// Null for a node without weights.
  const TensorData* weights = nullptr;
  /// Of the weights as written; 0 if an earlier node has the same ones.
  std::size_t bytes = 0;
  ErrorMeasures error = {};

  [[nodiscard]] DType dtype() const;
  /// The weights that `bytes` is for.
  [[nodiscard]] std::size_t own_weights() const { return bytes == 0 ? 0 : weights->num_elements(); }
};

/// Of each step that can lose something, in order. They point into the model and the placement.
std::vector<NodeOutcome> node_outcomes(const Model& model, const Placement& placement,
                                       const LayerWeights& weights, const Culprits& culprits,
                                       const Context& context);

/// `wanted`, unless no layer has that form. Then it is the form of the most weights.
Form prevailing_form(std::span<const NodeOutcome> nodes, Form wanted);

/// Adds the tables of nodes and tensors, and their totals. `wanted` is the scheme's form.
void report_nodes(std::span<const NodeOutcome> nodes, Form wanted, DType source_type,
                  bool is_dry_run, Report& report);

}  // namespace bitlathe::onnx
