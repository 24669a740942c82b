// Which nodes of a prepared model are quantized, and in what form.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "models/onnx/layer.h"

namespace bitlathe::onnx {

inline constexpr float kLargestHalf = 65504;

enum class Form {
  Float,
  /// int8 between QuantizeLinear and DequantizeLinear, with ranges from calibration.
  Static,
  /// int8, with the input's range found on each run.
  Dynamic,
  /// The weights are stored as int8, and the node runs in float.
  Weights,
  /// The weights are stored as int4, in blocks.
  Blocks,
  Half,
};

std::string_view form_name(Form form);

struct Step {
  std::string node;
  std::string op;
  Form form;
  /// Why the form is not the one that was asked for.
  std::string reason = {};
  std::optional<Layer> layer = {};
  /// The values that a Static or Half node takes and gives in that form.
  Names inputs = {};
  Names outputs = {};
  /// A Relu or Clip that quantizing the output makes needless. The output is then that node's.
  std::string absorbed = {};
  /// It only moves or picks codes, and so loses nothing.
  bool passes_codes = false;
};

struct Placement {
  /// In the order of the graph.
  std::vector<Step> steps;
  /// For each value of a Static step, the value whose range it uses: mostly itself.
  std::map<std::string, std::string> range_sources;

  /// The values whose ranges are used.
  [[nodiscard]] Names ranged_values() const;
};

/// Gives a reason to keep a node in float, or else nothing. The layer may be null.
using Exclusion = std::function<std::string(const Node&, const Layer*)>;

/// `wanted` is Static, Dynamic, Blocks or Half.
Placement place(const Model& model, Form wanted, const Exclusion& exclusion);

}  // namespace bitlathe::onnx
