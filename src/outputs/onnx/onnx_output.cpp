#include "outputs/onnx/onnx_output.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "calibrate/onnx/sessions.h"
#include "core/fail.h"
#include "core/parallel.h"
#include "core/text.h"
#include "diagnosis/onnx/sections.h"
#include "files/io/input_file.h"
#include "models/onnx/open_graph.h"
#include "models/onnx/prepare.h"
#include "outputs/onnx/graph_trials.h"
#include "report/fields.h"
#include "rounding/blas.h"
#include "tensor/default_granularity.h"

namespace bitlathe::onnx {
namespace {

GraphRecipe graph_recipe(const Recipe& recipe) {
  const auto require = [](bool condition, std::string_view otherwise) {
    if (!condition) fail(ErrorCode::InvalidArgument, "{}", otherwise);
  };
  GraphRecipe graph = {
      .scheme = recipe.scheme.empty() ? "int8" : lower_case(recipe.scheme),
      .form = recipe.calibration ? Form::Static : Form::Dynamic,
      .methods = {RangeMethod::mse(), RangeMethod::min_max(), RangeMethod::percentile(99.999),
                  RangeMethod::percentile(), RangeMethod::entropy(), RangeMethod::std_dev(6)},
      .error_limit = recipe.max_error.value_or(kUsualErrorLimit)};
  if (graph.scheme != "int8") graph.form = graph.scheme == "int4" ? Form::Blocks : Form::Half;
  require(graph.form != Form::Half || graph.scheme == "f16",
          fmt::format("ONNX output has no scheme \"{}\"; use int8, int4 or f16", recipe.scheme));
  const Granularity wanted =
      recipe.granularity.value_or(default_granularity(DType::QInt4, WeightUse::OnnxNode));
  const std::size_t block = graph.block_size = wanted.group_size;
  require(
      graph.form == Form::Blocks
          ? wanted == Granularity::per_group(block) && std::has_single_bit(block) && block >= 16 &&
                block <= 256
          : !recipe.granularity || (graph.scheme == "int8" && wanted == Granularity::per_channel()),
      "in ONNX, --granularity is channel for int8, and group:16, 32, 64, 128 or 256 for int4");
  require(!recipe.range || graph.form == Form::Static,
          "--range is for static int8, which needs --calibration");
  if (recipe.range) graph.methods = {*recipe.range};
  require(!recipe.calibration || recipe.calibration->data.front() != kOwnText,
          "an ONNX model cannot make its own samples; pass a file or a folder to --calibration");
  for (const Overrides::Rule& rule : recipe.overrides.rules()) {
    require(lower_case(rule.scheme) == "f32" || means_keep(rule.scheme),
            fmt::format("in ONNX, an override keeps nodes in float: write REGEX=f32, not \"{}\"",
                        rule.text));
  }
  return graph;
}

bool has_real_samples(const Recipe& recipe) {
  return recipe.calibration || !recipe.validation.empty();
}

Placement place_steps(const Model& model, Form form, const Overrides& overrides,
                      const std::set<std::string>& overflowing = {}) {
  return place(model, form, [&](const Node& node, const Layer* layer) -> std::string {
    const Overrides::Rule* rule = overrides.find(node.name);
    if (rule == nullptr && layer != nullptr) rule = overrides.find(layer->weight);
    if (rule != nullptr) return "--override " + rule->text;
    return overflowing.contains(node.name) ? "its values go beyond the range of f16" : "";
  });
}

Observations observed(const OpenedGraph& source, Observations wanted, const Context& context) {
  observe(source.model, *source.calibration, source.held_out.rest(), wanted, context);
  return wanted;
}

/// The CPU runs most f16 nodes in f32, so measuring would not show an overflow.
std::set<std::string> overflowing_nodes(const GraphPlan& plan, const Context& context) {
  const Graph& graph = plan.source.model.graph;
  std::set<std::string> observable;
  for (const Node& node : graph.nodes) observable.insert(node.outputs.begin(), node.outputs.end());
  for (const Value& input : graph.inputs) observable.insert(input.name);
  std::multimap<std::string, std::string> nodes;
  Observations seen;
  for (const Step& step : plan.placement.steps) {
    for (const Names* names : {&step.inputs, &step.outputs}) {
      for (const std::string& name : *names) {
        if (observable.contains(name)) seen.add_histograms({nodes.emplace(name, step.node)->first});
      }
    }
  }
  seen = observed(plan.source, std::move(seen), context);
  std::set<std::string> overflowing;
  for (const auto& [value, node] : nodes) {
    const CalibrationData& data = seen.histograms.at(value);
    if (std::max(-data.min(), data.max()) > kLargestHalf) overflowing.insert(node);
  }
  return overflowing;
}

/// The histogram of each value that needs a range, and the statistics of each layer's input.
Observations observe_inputs(const GraphPlan& plan, const Context& context) {
  Observations wanted;
  wanted.add_histograms(plan.placement.ranged_values());
  for (const Step& step : plan.placement.steps) {
    // Shared weights are rounded once, for all of their readers.
    if (step.form != plan.recipe.form || !step.layer || step.layer->shares_weights) continue;
    wanted.inputs.try_emplace(step.node, *step.layer, blas::is_available());
  }
  return observed(plan.source, std::move(wanted), context);
}

/// Gives a warning if preparing the model changed its results. Throws if raising its opset did.
std::vector<std::string> prepare_and_check(Model& model, std::int64_t opset,
                                           const HeldOut& held_out, const Context& context) {
  // Beyond this, one more session may not fit in memory.
  constexpr std::size_t kAlwaysChecked = std::size_t{1} << 30;
  const double tolerance = model.original_type == DType::F16 ? 0.05 : 0.005;
  const auto error = [&] {
    return held_out.measure(held_out.final(), seeded_session(model, context), 1).worst();
  };
  if (held_out.can_measure() && model.original_opset < opset && error() > tolerance) {
    fail(ErrorCode::Unsupported,
         "raising the opset of {} from {} to {} changes its results by {:.3g}%; export it again at "
         "that opset",
         model.files[0].string(), model.original_opset, opset, 100 * error());
  }
  prepare(model, context);
  if (!held_out.can_measure() || total_size(model.files) > kAlwaysChecked || error() <= tolerance)
    return {};
  return {fmt::format(
      "the model's results change by {:.3g}% with the order of its float operations alone, "
      "so the errors here are not all from quantizing",
      100 * error())};
}

void report_loss(const GraphPlan& plan, const WrittenGraph& written, const Recipe& recipe,
                 const Context& context, Report& report) {
  const HeldOut& held_out = plan.source.held_out;
  const double limit = plan.recipe.error_limit;
  if (plan.original_score) {
    append(report.summary,
           {{"original_metric", "metric before", *plan.original_score},
            {"quantized_metric", "metric after", score_of(written.model, recipe, context)}});
  }
  if (!held_out.can_measure()) return;
  const OutputErrors errors =
      held_out.measure(held_out.final(), seeded_session(written.model, written.session, context));
  report.tables.push_back(errors.table());
  report.summary.push_back({"output_error", "output error", errors.worst(), Unit::Share});
  // A made-up input gives no verdict.
  if (has_real_samples(recipe)) {
    std::ranges::copy(
        errors.warnings(recipe.metric || std::isinf(limit) ? kUsualErrorLimit : limit),
        std::back_inserter(report.warnings));
    if (errors.worst() > limit && !recipe.metric) {
      report.warnings.push_back(
          fmt::format("the output error of {:.3g}% is over the limit of {:g}%",
                      100 * errors.worst(), 100 * limit));
    }
  }
  report_speed(plan.source.original, written.session, held_out.final().samples[0], errors.outputs(),
               report);
}

void locate_loss(const GraphPlan& plan, std::span<const NodeOutcome> nodes, const Context& context,
                 Report& report) {
  std::map<std::string, InputValues> inputs;
  for (const NodeOutcome& node : nodes) {
    if (node.form != Form::Static) continue;
    const CalibrationData& values =
        plan.histograms.at(plan.placement.range_sources.at(node.step->inputs[0]));
    inputs[node.step->node] = {
        &values, values.range(plan.recipe.methods[plan.chosen.method], {DType::QUInt8})};
  }
  const ErrorWithout error_without = [&](const std::set<std::string>& in_float) {
    Variant variant = plan.chosen;
    variant.in_float.insert(in_float.begin(), in_float.end());
    return output_error(plan, variant, plan.source.held_out.final(), context, kRankingSamples);
  };
  diagnose(nodes, inputs, plan.source.held_out.can_measure() ? error_without : nullptr,
           plan.culprits.empty() ? Advice::Overrides : Advice::ErrorLimit, context, report);
}

}  // namespace

OnnxOutput::OnnxOutput(const Recipe& recipe) : recipe_(recipe), graph_(graph_recipe(recipe)) {}

OpenedGraph OnnxOutput::open(const Context& context) const {
  const std::int64_t opset = graph_.form == Form::Blocks ? kInt4Opset : kInt8Opset;
  Model model = open_model(recipe_.input, {opset}, context);
  if (const std::string op = quantized_op(model); !op.empty()) {
    fail(ErrorCode::Unsupported,
         "{} is already quantized, as its {} nodes show; start from the float model", recipe_.input,
         op);
  }
  std::vector<std::filesystem::path> files = model.files;
  const auto samples_at = [&](const std::filesystem::path& path) -> std::optional<Samples> {
    if (path.empty()) return std::nullopt;
    Samples samples(path, model.graph.inputs);
    files.insert(files.end(), samples.files().begin(), samples.files().end());
    return samples;
  };
  auto calibration = samples_at(recipe_.calibration ? recipe_.calibration->data.front() : "");
  const auto validation = samples_at(recipe_.validation);
  refuse_to_replace(files, data_path_for(recipe_.output));
  Session original = open_original(model, context);
  HeldOut held_out(model, original, validation ? &*validation : nullptr,
                   calibration ? &*calibration : nullptr, context);
  std::vector<std::string> warnings = prepare_and_check(model, opset, held_out, context);
  return {std::move(model),       std::move(files),    std::move(original),
          std::move(calibration), std::move(held_out), std::move(warnings)};
}

GraphPlan OnnxOutput::plan(OpenedGraph opened) const {
  Placement placement = place_steps(opened.model, graph_.form, recipe_.overrides);
  Names names;
  for (const Step& step : placement.steps) {
    names.push_back(step.node);
    if (step.layer) names.push_back(step.layer->weight);
    if (step.layer && step.form != Form::Float) require_finite(opened.model, *step.layer);
  }
  if (names.size() == placement.steps.size()) {
    fail(ErrorCode::Unsupported,
         "{} has nothing to quantize: no convolution, product, recurrent layer or Gather has "
         "constant float weights",
         recipe_.input);
  }
  std::vector<std::string> warnings = opened.warnings;
  std::ranges::copy(recipe_.overrides.warn_of_unused(names), std::back_inserter(warnings));
  return {std::move(opened), graph_, std::move(placement), std::move(warnings)};
}

GraphPlan OnnxOutput::calibrate(GraphPlan plan, const Context& context) const {
  Model& model = plan.source.model;
  Observations seen;
  if (graph_.form == Form::Static) {
    Smoothing smoothing(model, plan.placement);
    observed(plan.source, {.channels = &smoothing.statistics()}, context);
    smoothing.apply(model, context);
    plan.placement = place_steps(model, graph_.form, recipe_.overrides);
  }
  if (recipe_.calibration && graph_.form == Form::Half) {
    plan.placement =
        place_steps(model, graph_.form, recipe_.overrides, overflowing_nodes(plan, context));
  } else if (recipe_.calibration) {
    seen = observe_inputs(plan, context);
  }
  plan.variants = make_variants(model, plan.placement, graph_, seen, context);
  plan.chosen.feedback = plan.variants.can_feed_back;
  plan.histograms = std::exchange(seen, {}).histograms;
  std::size_t skipped = 0;
  for (const auto& entry : plan.histograms) skipped += entry.second.num_skipped();
  if (skipped != 0) {
    plan.warnings.push_back(
        fmt::format("calibration skipped {} values that were NaN or infinite", skipped));
  }
  if (has_real_samples(recipe_)) choose_variant(plan, context);
  if (has_real_samples(recipe_) || recipe_.metric) spare_culprits(plan, recipe_, context);
  const auto is_quantized = [&](const Step& step) {
    return step.layer && step.form != Form::Float && !plan.culprits.contains(step.node);
  };
  if (!plan.culprits.empty() && std::ranges::none_of(plan.placement.steps, is_quantized)) {
    plan.warnings.emplace_back(
        "every node stayed in float to meet the error limit; a higher --max-error would allow "
        "some");
  }
  return plan;
}

WrittenGraph execute(const GraphPlan& plan, const Recipe& recipe, const Context& context) {
  Model model = plan.variants.build(plan.source.model, plan.placement, plan.chosen);
  // A dry run measures the real thing too.
  auto writer = std::make_unique<ModelWriter>(
      recipe.dry_run ? std::filesystem::temp_directory_path() / recipe.output.filename()
                     : recipe.output);
  Session session = writer->write(model, context);
  return {std::move(model), std::move(writer), std::move(session)};
}

Report report_on(const GraphPlan& plan, const WrittenGraph& written, const Recipe& recipe,
                 const Context& context) {
  const HeldOut& held_out = plan.source.held_out;
  const double limit = plan.recipe.error_limit;
  const bool is_real = has_real_samples(recipe);
  const std::vector<NodeOutcome> nodes =
      node_outcomes(plan.source.model, plan.placement,
                    plan.variants.weights[plan.chosen.feedback ? 1 : 0], plan.culprits, context);
  Report report = {
      .command = "quantize",
      .summary = {text_field("input", "input", recipe.input),
                  text_field("output", recipe.dry_run ? "would write" : "output",
                             recipe.output.string()),
                  text_field("scheme", "", plan.recipe.scheme),
                  text_field("form", "scheme", form_name(prevailing_form(nodes, plan.recipe.form))),
                  {"dry_run", "", recipe.dry_run}},
      .warnings = plan.warnings};
  std::ranges::copy(held_out.warnings(), std::back_inserter(report.warnings));
  if (plan.trials) report.tables.push_back(*plan.trials);
  append(report.summary,
         written_sizes(total_size(plan.source.model.files), written.writer->bytes()));
  report_nodes(nodes, plan.recipe.form, plan.source.model.original_type, recipe.dry_run, report);
  if (recipe.calibration)
    report.summary.push_back(
        text_field("calibration", "calibrated on", recipe.calibration->data.front()));
  append(report.summary,
         {method_field(plan.recipe, plan.chosen),
          {"error_feedback", plan.variants.can_feed_back ? "error feedback" : "",
           plan.chosen.feedback},
          count_field("calibration_samples", recipe.calibration ? "samples to calibrate" : "",
                      held_out.rest().size()),
          count_field("choosing_samples", is_real ? "samples to choose" : "",
                      held_out.choosing().samples.size()),
          count_field("held_out_samples", is_real ? "samples to measure" : "",
                      is_real ? held_out.final().samples.size() : 0),
          {"error_limit", is_real ? "error limit" : "", limit, Unit::Share}});
  report_loss(plan, written, recipe, context, report);
  if (recipe.locates_loss) locate_loss(plan, nodes, context, report);
  return report;
}

}  // namespace bitlathe::onnx
