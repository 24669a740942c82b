// prepare → place → calibrate → round → choose by measuring → guard → write and check.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "bitlathe/quantize.h"
#include "calibrate/onnx/held_out.h"
#include "calibrate/onnx/observe.h"
#include "calibrate/onnx/output_errors.h"
#include "commands/onnx/graph_commands.h"
#include "core/fail.h"
#include "core/parallel.h"
#include "diagnosis/onnx/guard.h"
#include "diagnosis/onnx/sections.h"
#include "diagnosis/tables.h"
#include "files/io/input_file.h"
#include "models/onnx/open_graph.h"
#include "models/onnx/prepare.h"
#include "models/onnx/rewrite.h"
#include "outputs/onnx/onnx_recipe.h"
#include "report/fields.h"
#include "rounding/blas.h"

namespace bitlathe::onnx {
namespace {

/// Locating the loss takes dozens of trials, and a few samples rank the layers well enough.
constexpr std::size_t kLocatingSamples = 8;

/// One way to quantize the model, of those that are measured.
struct Choice {
  std::size_t method = 0;
  bool feedback = false;
  std::set<std::string> in_float = {};

  auto operator<=>(const Choice&) const = default;
};

class Job {
 public:
  Job(const QuantizeFileOptions& options, const Context& context)
      : options_(options), context_(context), recipe_(options) {}

  Report run() && {
    std::optional<ModelWriter> writer;
    if (!options_.dry_run) writer.emplace(options_.output);
    load();
    const Session original = open_original(model_, context_);
    hold_out(original);
    prepare(model_, context_);
    find_placement();
    if (calibration_) calibrate();
    round_layers();
    if (has_real_samples()) {
      choose();
      guard();
    }

    const Model result = build(choice_);
    // A dry run measures the real thing too.
    if (!writer)
      writer.emplace(std::filesystem::temp_directory_path() / options_.output.filename());
    const Session quantized = writer->write(result, context_);
    const std::vector<NodeOutcome> nodes =
        node_outcomes(model_, placement_, weights_[choice_.feedback ? 1 : 0], culprits_, context_);
    describe(nodes, writer->bytes());
    if (held_out_->can_measure()) report_accuracy(original, quantized);
    if (!options_.report.empty()) locate_loss(nodes);
    throw_if_cancelled(context_);
    if (!options_.dry_run) writer->commit();
    return std::move(report_);
  }

 private:
  template <class... Args>
  void warn(fmt::format_string<Args...> format, Args&&... arguments) {
    report_.warnings.push_back(fmt::format(format, std::forward<Args>(arguments)...));
  }

  [[nodiscard]] bool has_real_samples() const {
    return calibration_ || !options_.validation.empty();
  }

  void protect(std::span<const std::filesystem::path> inputs) const {
    refuse_to_replace(inputs, options_.output);
    refuse_to_replace(inputs, data_path_for(options_.output));
  }

  void load() {
    model_ = open_model(options_.input, {recipe_.form == Form::Blocks ? kInt4Opset : kInt8Opset},
                        context_);
    protect(model_.files);
    if (const std::string op = quantized_op(model_); !op.empty()) {
      fail(ErrorCode::Unsupported,
           "{} is already quantized, as its {} nodes show; start from the float model",
           options_.input, op);
    }
    if (options_.calibration.empty()) return;
    protect(calibration_.emplace(options_.calibration, model_.graph.inputs).files());
  }

  void hold_out(const Session& original) {
    std::optional<Samples> validation;
    if (!options_.validation.empty())
      protect(validation.emplace(options_.validation, model_.graph.inputs).files());
    held_out_.emplace(model_, original, validation ? &*validation : nullptr,
                      calibration_ ? &*calibration_ : nullptr, context_);
    report_.warnings = held_out_->warnings();
  }

  void place_steps() {
    placement_ =
        place(model_, recipe_.form, [&](const Node& node, const Layer* layer) -> std::string {
          const Overrides::Rule* rule = recipe_.overrides.find(node.name);
          if (rule == nullptr && layer != nullptr) rule = recipe_.overrides.find(layer->weight);
          if (rule != nullptr) return "--override " + rule->text;
          return overflowing_.contains(node.name) ? "its values go beyond the range of f16" : "";
        });
  }

  void find_placement() {
    place_steps();
    Names names;
    for (const Step& step : placement_.steps) {
      names.push_back(step.node);
      if (step.layer) names.push_back(step.layer->weight);
      if (step.layer && step.form != Form::Float) require_finite(model_, *step.layer);
    }
    if (std::ranges::none_of(placement_.steps,
                             [](const Step& step) { return step.layer.has_value(); })) {
      fail(ErrorCode::Unsupported,
           "{} has nothing to quantize: no Conv, Gemm, MatMul or Gather has constant f32 weights",
           options_.input);
    }
    std::ranges::copy(recipe_.overrides.warn_of_unused(names),
                      std::back_inserter(report_.warnings));
  }

  /// The CPU runs most f16 nodes in f32, so measuring would not show an overflow.
  void find_overflows() {
    std::set<std::string> observable;
    for (const Node& node : model_.graph.nodes)
      observable.insert(node.outputs.begin(), node.outputs.end());
    for (const Value& input : model_.graph.inputs) observable.insert(input.name);
    std::multimap<std::string, std::string> nodes;
    for (const Step& step : placement_.steps) {
      for (const Names* names : {&step.inputs, &step.outputs}) {
        for (const std::string& name : *names) {
          if (observable.contains(name))
            observations_.add_histograms({nodes.emplace(name, step.node)->first});
        }
      }
    }
    observe(model_, *calibration_, held_out_->rest(), observations_, context_);
    for (const auto& [value, node] : nodes) {
      const CalibrationData& data = observations_.histograms.at(value);
      if (std::max(-data.min(), data.max()) > kLargestHalf) overflowing_.insert(node);
    }
    place_steps();
  }

  void calibrate() {
    if (recipe_.form == Form::Half) return find_overflows();
    if (recipe_.form == Form::Static) {
      Smoothing smoothing(model_, placement_);
      Observations channels = {.channels = &smoothing.statistics()};
      observe(model_, *calibration_, held_out_->rest(), channels, context_);
      smoothing.apply(model_, context_);
      place_steps();
    }
    observations_.add_histograms(placement_.ranged_values());
    for (const Step& step : placement_.steps) {
      // Shared weights are rounded once, for all of their readers.
      if (step.form != recipe_.form || !step.layer || step.layer->shares_weights) continue;
      observations_.moments.try_emplace(step.node, *step.layer, blas::is_available());
    }
    observe(model_, *calibration_, held_out_->rest(), observations_, context_);
    choose_ranges();
  }

  void choose_ranges() {
    const Names values = placement_.ranged_values();
    params_.resize(recipe_.methods.size());
    parallel_for(context_, params_.size(), 1, [&](std::size_t method, std::size_t) {
      for (const std::string& value : values) {
        params_[method][value] =
            observations_.histograms.at(value).params(recipe_.methods[method], {DType::QUInt8});
      }
    });
    std::size_t skipped = 0;
    for (const auto& entry : observations_.histograms) skipped += entry.second.num_skipped();
    if (skipped != 0) warn("calibration skipped {} values that were NaN or infinite", skipped);
  }

  /// What the biases of all these steps need, whichever range method is chosen.
  [[nodiscard]] std::vector<float> least_scales(std::span<const Step* const> steps) const {
    std::vector<float> least(steps[0]->layer->rows);
    for (const Step* step : steps) {
      if (step->form != Form::Static || step->op == "MatMul") continue;
      for (const ValueParams& params : params_) {
        const float scale = params.at(placement_.range_sources.at(step->layer->input)).scales[0];
        std::ranges::transform(least, least_weight_scales(bias_of(model_, *step->layer), scale),
                               least.begin(), [](float a, float b) { return std::max(a, b); });
      }
    }
    return least;
  }

  void round_layers() {
    // The steps that can use the same codes.
    std::map<std::tuple<std::string, Layer::Kind, bool>, std::vector<const Step*>> sharers;
    for (const Step& step : placement_.steps) {
      if (!step.layer || step.form == Form::Float || step.form == Form::Half) continue;
      sharers[{step.layer->weight, step.layer->kind, step.form == Form::Weights}].push_back(&step);
    }
    std::vector<std::span<const Step* const>> groups;
    groups.reserve(sharers.size());
    for (const auto& entry : sharers) groups.emplace_back(entry.second);
    can_feed_back_ = blas::is_available() && !observations_.moments.empty();
    choice_.feedback = can_feed_back_;
    std::vector<std::array<std::shared_ptr<const RoundedWeights>, 2>> rounded(groups.size());
    const auto round = [&](std::size_t i, std::size_t) {
      const Step& step = *groups[i][0];
      const std::vector<float> least = least_scales(groups[i]);
      const auto moments = observations_.moments.find(step.node);
      RoundingOptions options = {step.form, recipe_.block_size, least};
      if (moments != observations_.moments.end()) options.inputs = &moments->second;
      rounded[i].fill(
          std::make_shared<RoundedWeights>(round_weights(model_, *step.layer, options, context_)));
      options.feedback = can_feed_back_ && options.inputs != nullptr;
      if (options.feedback)
        rounded[i][1] =
            std::make_shared<RoundedWeights>(round_weights(model_, *step.layer, options, context_));
    };
    ordered_pipeline(context_, groups.size(), round, [&](std::size_t i, std::size_t) {
      for (const Step* step : groups[i]) {
        for (const int feedback : {0, 1}) weights_[feedback][step->node] = rounded[i][feedback];
      }
      report_progress(context_, {"rounding", i + 1, groups.size()});
    });
    observations_.moments.clear();
  }

  [[nodiscard]] Model build(const Choice& choice) const {
    return rewrite(model_, placement_, weights_[choice.feedback ? 1 : 0], params_[choice.method],
                   choice.in_float);
  }

  [[nodiscard]] double measure(const Choice& choice, std::size_t most_samples) const {
    return held_out_->measure(Session(image_of(build(choice)), context_), most_samples).worst();
  }

  double error_of(const Choice& choice) {
    if (!held_out_->can_measure()) return 0;
    const auto [entry, is_new] = measured_.try_emplace(choice);
    if (is_new) entry->second = measure(choice, SIZE_MAX);
    return entry->second;
  }

  [[nodiscard]] Field method_field(const Choice& choice) const {
    if (recipe_.form != Form::Static) return {"range_method", "", {}};
    return text_field("range_method", "range method", recipe_.methods[choice.method].name());
  }

  void choose() {
    Table trials{
        "trials",
        calibration_ && recipe_.form != Form::Half ? "Tried, with every node quantized" : "",
        {}};
    const auto consider = [&](const Choice& choice) {
      if (error_of(choice) < error_of(choice_)) choice_ = choice;
      trials.rows.push_back({method_field(choice),
                             {"error_feedback", "error feedback", choice.feedback},
                             {"output_error", "output error", error_of(choice), Unit::Share}});
    };
    const std::size_t methods = recipe_.form == Form::Static ? params_.size() : 1;
    for (std::size_t method = 0; held_out_->can_measure() && method < methods; ++method) {
      consider({method, can_feed_back_});
      report_progress(context_, {"choosing ranges", method + 1, methods});
    }
    if (held_out_->can_measure() && can_feed_back_) consider({choice_.method, false});
    report_.tables.push_back(std::move(trials));
  }

  void guard() {
    const double error = error_of(choice_);
    if (error <= recipe_.error_limit) return;
    report_notice(context_, fmt::format("the output error is {:.2f}%, over the limit of {:g}%: "
                                        "looking for the nodes that cause it",
                                        100 * error, 100 * recipe_.error_limit));
    Names nodes;
    for (const Step& step : placement_.steps) {
      if (step.form != Form::Float && !step.passes_codes) nodes.push_back(step.node);
    }
    const auto error_without = [&](const std::set<std::string>& in_float) {
      return error_of({choice_.method, choice_.feedback, in_float});
    };
    culprits_ = find_culprits(nodes, recipe_.error_limit, error_without);
    for (const Culprit& culprit : culprits_) choice_.in_float.insert(culprit.node);
    if (!nodes.empty() && choice_.in_float.size() == nodes.size()) {
      warn(
          "every node stayed in float to meet the error limit; a higher --max-error would allow "
          "some");
    }
  }

  void describe(std::span<const NodeOutcome> nodes, std::size_t output_bytes) {
    report_.summary = {
        text_field("input", "input", options_.input),
        text_field("output", options_.dry_run ? "would write" : "output", options_.output.string()),
        text_field("scheme", "", recipe_.scheme),
        text_field("form", "scheme", form_name(recipe_.form)),
        {"dry_run", "", options_.dry_run}};
    append(report_.summary, written_sizes(total_size(model_.files), output_bytes));
    report_nodes(nodes, recipe_.form, options_.dry_run, report_);
    if (calibration_)
      report_.summary.push_back(text_field("calibration", "calibrated on", options_.calibration));
    append(report_.summary,
           {method_field(choice_),
            {"error_feedback", can_feed_back_ ? "error feedback" : "", choice_.feedback},
            count_field("calibration_samples", calibration_ ? "samples to calibrate" : "",
                        held_out_->rest().size()),
            count_field("held_out_samples", has_real_samples() ? "samples to measure" : "",
                        has_real_samples() ? held_out_->samples().size() : 0),
            {"error_limit", has_real_samples() ? "error limit" : "", recipe_.error_limit,
             Unit::Share}});
  }

  void locate_loss(std::span<const NodeOutcome> nodes) {
    std::map<std::string, InputValues> inputs;
    for (const NodeOutcome& node : nodes) {
      if (node.form != Form::Static) continue;
      const CalibrationData& values =
          observations_.histograms.at(placement_.range_sources.at(node.step->inputs[0]));
      inputs[node.step->node] = {&values,
                                 values.range(recipe_.methods[choice_.method], {DType::QUInt8})};
    }
    const ErrorWithout error_without = [&](std::set<std::string> in_float) {
      in_float.insert(choice_.in_float.begin(), choice_.in_float.end());
      return measure({choice_.method, choice_.feedback, in_float}, kLocatingSamples);
    };
    diagnose(nodes, inputs, held_out_->can_measure() ? error_without : nullptr, context_, report_);
    // The guard would spend what an override gains on quantizing other nodes.
    if (!culprits_.empty()) withdraw_suggestions(report_);
  }

  void report_accuracy(const Session& original, const Session& quantized) {
    const OutputErrors errors = held_out_->measure(quantized);
    report_.tables.push_back(errors.table());
    report_.summary.push_back({"output_error", "output error", errors.worst(), Unit::Share});
    if (errors.worst() > recipe_.error_limit) {
      warn("the output error of {:.3g}% is over the limit of {:g}%", 100 * errors.worst(),
           100 * recipe_.error_limit);
    }
    report_speed(original, quantized, held_out_->samples()[0], errors.outputs(), report_);
  }

  const QuantizeFileOptions& options_;
  const Context& context_;
  Recipe recipe_;
  Report report_ = {.command = "quantize"};
  Model model_;

  std::optional<Samples> calibration_;
  std::optional<HeldOut> held_out_;

  Placement placement_;
  std::set<std::string> overflowing_;
  Observations observations_;
  /// For each of the recipe's methods.
  std::vector<ValueParams> params_ = std::vector<ValueParams>(1);
  /// Without error feedback, and with it.
  LayerWeights weights_[2];
  bool can_feed_back_ = false;

  Choice choice_;
  std::map<Choice, double> measured_;
  std::vector<Culprit> culprits_;
};

}  // namespace

Report quantize_model(const QuantizeFileOptions& options, const Context& context) {
  return Job(options, context).run();
}

}  // namespace bitlathe::onnx
