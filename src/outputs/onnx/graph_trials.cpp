#include "outputs/onnx/graph_trials.h"

#include <fmt/format.h>

#include <cmath>

#include "bitlathe/culprits.h"
#include "calibrate/onnx/sessions.h"
#include "core/parallel.h"
#include "files/io/output_folder.h"
#include "models/onnx/model_file.h"
#include "report/fields.h"

namespace bitlathe::onnx {
namespace {

/// Of the variant, whose nodes in float may be any.
using Judge = std::function<double(const Variant&)>;

/// Keeps nodes in float until `loss` is within `limit`. `harm` ranks them.
void spare_until_met(GraphPlan& plan, const Judge& harm, const Judge& loss, double limit,
                     const Context& context) {
  Names nodes;
  for (const Step& step : plan.placement.steps) {
    if (step.form != Form::Float && !step.passes_codes) nodes.push_back(step.node);
  }
  const auto error_of = [&](const CulpritTrials::Layers& quantized) {
    Variant variant = {plan.chosen.method, plan.chosen.feedback, {nodes.begin(), nodes.end()}};
    for (const std::size_t i : quantized) variant.in_float.erase(nodes[i]);
    return harm(variant);
  };
  const auto is_met = [&](const CulpritTrials::Layers& spared) {
    Variant variant = {plan.chosen.method, plan.chosen.feedback};
    for (const std::size_t i : spared) variant.in_float.insert(nodes[i]);
    return loss(variant) <= limit;
  };
  plan.culprits.clear();
  plan.chosen.in_float.clear();
  if (is_met({})) return;
  report_notice(context, "the error is over the limit: looking for the nodes that cause it");
  for (const Culprit& culprit : find_culprits({nodes.size(), error_of, is_met}, context)) {
    plan.culprits[nodes[culprit.layer]] = culprit.error;
    plan.chosen.in_float.insert(nodes[culprit.layer]);
  }
}

}  // namespace

double output_error(const GraphPlan& plan, const Variant& variant, const Reference& reference,
                    const Context& context, std::size_t most_samples) {
  if (reference.samples.empty()) return 0;
  const Model model = plan.variants.build(plan.source.model, plan.placement, variant);
  return plan.source.held_out.measure(reference, seeded_session(model, context), most_samples)
      .worst();
}

double score_of(const Model& model, const Recipe& recipe, const Context& context) {
  // Never committed, and so removed again.
  const OutputFolder folder(std::filesystem::temp_directory_path() / "bitlathe-trial",
                            OutputFolder::Existing::Replace);
  const std::filesystem::path path = folder.path() / "trial.onnx";
  ModelWriter writer(path);
  writer.write(model, context);
  writer.commit();
  return recipe.metric(path);
}

Field method_field(const GraphRecipe& recipe, const Variant& variant) {
  if (recipe.form != Form::Static) return {"range_method", "", {}};
  return text_field("range_method", "range method", recipe.methods[variant.method].name());
}

void choose_variant(GraphPlan& plan, const Context& context) {
  const Form form = plan.recipe.form;
  const HeldOut& held_out = plan.source.held_out;
  const bool has_choice = plan.source.calibration && form != Form::Half;
  Table& trials =
      plan.trials.emplace("trials", has_choice ? "Tried, with every node quantized" : "");
  if (!held_out.can_measure()) return;
  double least = INFINITY;
  const auto consider = [&](const Variant& variant) {
    const double error =
        output_error(plan, variant, has_choice ? held_out.choosing() : held_out.final(), context);
    if (error < least) plan.chosen = variant;
    least = std::min(least, error);
    trials.rows.push_back({method_field(plan.recipe, variant),
                           {"error_feedback", "error feedback", variant.feedback},
                           {"output_error", "output error", error, Unit::Share}});
  };
  const std::size_t methods = form == Form::Static ? plan.recipe.methods.size() : 1;
  for (std::size_t method = 0; method < methods; ++method) {
    consider({method, plan.variants.can_feed_back});
    report_progress(context, {"choosing ranges", method + 1, methods});
  }
  if (plan.variants.can_feed_back) consider({plan.chosen.method, false});
}

void spare_culprits(GraphPlan& plan, const Recipe& recipe, const Context& context) {
  HeldOut& held_out = plan.source.held_out;
  const double limit = plan.recipe.error_limit;
  const auto judge_on = [&](const Reference& reference, std::size_t most) -> Judge {
    return [&, samples = &reference, most](const Variant& it) {
      return output_error(plan, it, *samples, context, most);
    };
  };
  const auto spare_on = [&](const Reference& reference) {
    spare_until_met(plan, judge_on(reference, kRankingSamples), judge_on(reference, SIZE_MAX),
                    error_to_aim_at(limit, reference.samples.size()), context);
  };
  if (recipe.metric) {
    plan.original_score = score_of(plan.source.model, recipe, context);
    const Judge fall = [&](const Variant& it) {
      return *plan.original_score -
             score_of(plan.variants.build(plan.source.model, plan.placement, it), recipe, context);
    };
    // An error ranks nodes better than a score does, which moves in steps.
    const Reference& ranking =
        held_out.choosing().samples.empty() ? held_out.final() : held_out.choosing();
    if (recipe.max_error)
      spare_until_met(plan, held_out.can_measure() ? judge_on(ranking, kRankingSamples) : fall,
                      fall, limit, context);
    return;
  }
  if (!held_out.can_measure() || std::isinf(limit)) return;
  if (output_error(plan, plan.chosen, held_out.choosing(), context) > limit)
    spare_on(held_out.choosing());
  if (output_error(plan, plan.chosen, held_out.final(), context) <= limit) return;
  const bool is_shared =
      held_out.share_final_samples(plan.source.model, plan.source.original, context);
  spare_on(is_shared ? held_out.choosing() : held_out.final());
}

}  // namespace bitlathe::onnx
