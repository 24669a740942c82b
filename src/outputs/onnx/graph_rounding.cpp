#include "outputs/onnx/graph_rounding.h"

#include <algorithm>

#include "core/parallel.h"
#include "rounding/blas.h"

namespace bitlathe::onnx {
namespace {

/// What the biases of all these steps need, whichever range method is chosen.
std::vector<float> least_scales(const Model& model, const Placement& placement,
                                std::span<const ValueParams> by_method,
                                std::span<const Step* const> steps) {
  std::vector<float> least(steps[0]->layer->rows);
  for (const Step* step : steps) {
    if (step->form != Form::Static || step->op == "MatMul") continue;
    for (const ValueParams& params : by_method) {
      const float scale = params.at(placement.range_sources.at(step->layer->input)).scales[0];
      std::ranges::transform(least, least_weight_scales(bias_of(model, *step->layer), scale),
                             least.begin(), [](float a, float b) { return std::max(a, b); });
    }
  }
  return least;
}

/// The steps that can use the same codes.
std::vector<std::vector<const Step*>> sharing_groups(const Placement& placement) {
  std::map<std::tuple<std::string, Layer::Kind, bool>, std::vector<const Step*>> sharers;
  for (const Step& step : placement.steps) {
    if (!step.layer || step.form == Form::Float || step.form == Form::Half) continue;
    sharers[{step.layer->weight, step.layer->kind, step.form == Form::Weights}].push_back(&step);
  }
  std::vector<std::vector<const Step*>> groups;
  groups.reserve(sharers.size());
  for (auto& entry : sharers) groups.push_back(std::move(entry.second));
  return groups;
}

}  // namespace

Variants make_variants(const Model& model, const Placement& placement, const GraphRecipe& recipe,
                       const Observations& observations, const Context& context) {
  Variants variants = {.params = std::vector<ValueParams>(recipe.methods.size()),
                       .can_feed_back = blas::is_available() && !observations.inputs.empty()};
  const Names values = placement.ranged_values();
  parallel_for(context, recipe.methods.size(), 1, [&](std::size_t method, std::size_t) {
    for (const std::string& value : values) {
      variants.params[method][value] =
          observations.histograms.at(value).params(recipe.methods[method], {DType::QUInt8});
    }
  });

  const auto groups = sharing_groups(placement);
  std::vector<std::array<std::shared_ptr<const RoundedWeights>, 2>> rounded(groups.size());
  const auto round = [&](std::size_t i, std::size_t) {
    const Step& step = *groups[i][0];
    const std::vector<float> least = least_scales(model, placement, variants.params, groups[i]);
    RoundingOptions options = {step.form, recipe.block_size, least};
    if (const auto found = observations.inputs.find(step.node); found != observations.inputs.end())
      options.inputs = &found->second;
    const auto weights = [&] {
      return std::make_shared<RoundedWeights>(round_weights(model, *step.layer, options, context));
    };
    rounded[i].fill(weights());
    options.feedback = variants.can_feed_back && options.inputs != nullptr;
    if (options.feedback) rounded[i][1] = weights();
  };
  ordered_pipeline(context, groups.size(), round, [&](std::size_t i, std::size_t) {
    for (const Step* step : groups[i]) {
      for (const int fed : {0, 1}) variants.weights[fed][step->node] = rounded[i][fed];
    }
    report_progress(context, {"rounding", i + 1, groups.size()});
  });
  return variants;
}

}  // namespace bitlathe::onnx
