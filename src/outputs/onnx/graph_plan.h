#pragma once

#include "calibrate/onnx/held_out.h"
#include "diagnosis/onnx/node_report.h"
#include "outputs/onnx/graph_rounding.h"

namespace bitlathe::onnx {

struct OpenedGraph {
  Model model;
  /// With those of the samples.
  std::vector<std::filesystem::path> files;
  Session original;
  std::optional<Samples> calibration;
  HeldOut held_out;
  std::vector<std::string> warnings;
};

struct GraphPlan {
  OpenedGraph source;
  GraphRecipe recipe;
  Placement placement;
  std::vector<std::string> warnings;

  // From calibration.
  std::map<std::string, CalibrationData> histograms = {};
  Variants variants = {};
  Variant chosen = {};
  std::optional<Table> trials = {};
  Culprits culprits = {};
  /// By the user's metric.
  std::optional<double> original_score = {};
};

}  // namespace bitlathe::onnx
