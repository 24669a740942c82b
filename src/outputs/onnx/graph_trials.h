// Choosing among a model's quantized forms by running them.
#pragma once

#include "outputs/onnx/graph_plan.h"
#include "outputs/recipe.h"

namespace bitlathe::onnx {

/// Ranking the layers takes dozens of trials, and a few samples do that well enough.
inline constexpr std::size_t kRankingSamples = 8;

/// On no more than the first `most_samples`.
double output_error(const GraphPlan& plan, const Variant& variant, const Reference& reference,
                    const Context& context, std::size_t most_samples = SIZE_MAX);

/// What the user's metric makes of a model.
double score_of(const Model& model, const Recipe& recipe, const Context& context);

Field method_field(const GraphRecipe& recipe, const Variant& variant);

/// Takes the range method, with or without error feedback, that has the least error.
void choose_variant(GraphPlan& plan, const Context& context);

/// The guard: keeps as few nodes in float as it can, to meet the limit on the error or the metric.
void spare_culprits(GraphPlan& plan, const Recipe& recipe, const Context& context);

}  // namespace bitlathe::onnx
