#pragma once

#include <memory>

#include "calibrate/onnx/held_out.h"
#include "models/onnx/model_file.h"
#include "outputs/onnx/graph_rounding.h"
#include "outputs/recipe.h"

namespace bitlathe::onnx {

struct OpenedGraph {
  Model model;
  /// With those of the samples.
  std::vector<std::filesystem::path> files;
  Session original;
  std::optional<Samples> calibration;
  HeldOut held_out;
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
  std::vector<Culprit> culprits = {};
};

/// A model for ONNX Runtime. commands/driver.h says what each step is for.
class OnnxOutput {
 public:
  explicit OnnxOutput(const Recipe& recipe);

  [[nodiscard]] OpenedGraph open(const Context& context) const;
  [[nodiscard]] GraphPlan plan(OpenedGraph opened) const;
  /// Rounds the weights. Given samples, it first observes the model, and afterwards measures which
  /// variant is best and which nodes must stay in float.
  [[nodiscard]] GraphPlan calibrate(GraphPlan plan, const Context& context) const;

 private:
  const Recipe& recipe_;
  GraphRecipe graph_;
};

struct WrittenGraph {
  Model model;
  std::unique_ptr<ModelWriter> writer;
  Session session;

  void commit() const { writer->commit(); }
};

WrittenGraph execute(const GraphPlan& plan, const Recipe& recipe, const Context& context);
Report report_on(const GraphPlan& plan, const WrittenGraph& written, const Recipe& recipe,
                 const Context& context);

}  // namespace bitlathe::onnx
