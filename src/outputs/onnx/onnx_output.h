#pragma once

#include <memory>

#include "models/onnx/model_file.h"
#include "outputs/onnx/graph_plan.h"
#include "outputs/recipe.h"

namespace bitlathe::onnx {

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
