// Where in an ONNX model the loss is, found by quantizing one stretch of it at a time.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <span>
#include <string>

#include "bitlathe/calibration.h"
#include "diagnosis/onnx/node_report.h"
#include "diagnosis/tables.h"

namespace bitlathe::onnx {

/// A model's error when these nodes stay in float and the others are quantized.
using ErrorWithout = std::function<double(const std::set<std::string>& in_float)>;

/// What calibration saw of a static node's input, and the part of that which its codes cover.
struct InputValues {
  const CalibrationData* values;
  Range kept;
};

/// Adds the tables of --report. `inputs` are by node. Without `error_without`, which need not be
/// told of nodes that are in float already, the weights alone are judged.
void diagnose(std::span<const NodeOutcome> nodes, const std::map<std::string, InputValues>& inputs,
              const ErrorWithout& error_without, Advice advice, const Context& context,
              Report& report);

}  // namespace bitlathe::onnx
