// prepare → place → calibrate → round → choose by measuring → guard → write and check.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "bitlathe/quantize.h"
#include "calibration/blas.h"
#include "core/fail.h"
#include "core/parallel.h"
#include "files/input_file.h"
#include "models/onnx/prepare.h"
#include "models/onnx/rewrite.h"
#include "pipeline/fields.h"
#include "pipeline/onnx/commands.h"
#include "pipeline/onnx/guard.h"
#include "pipeline/onnx/observe.h"
#include "pipeline/onnx/open_model.h"
#include "pipeline/onnx/output_errors.h"
#include "pipeline/onnx/recipe.h"

namespace bitlathe::onnx {
namespace {

/// One sample in this many is held out, up to a number that bounds the guard's time and memory.
constexpr std::size_t kHeldOutEvery = 4;
constexpr std::size_t kMostHeldOut = 32;
constexpr std::size_t kMostValidation = 256;

/// `count` of [0, total), evenly spread.
std::vector<std::size_t> spread(std::size_t count, std::size_t total) {
  std::vector<std::size_t> indexes(count);
  for (std::size_t i = 0; i < count; ++i) indexes[i] = (i + 1) * total / count - 1;
  return indexes;
}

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
    describe(writer->bytes());
    if (errors_) report_accuracy(original, quantized);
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
    calibration_indexes_ = calibration_->all();
  }

  /// Sets aside the samples to measure on, with the float model's outputs for them.
  void hold_out(const Session& original) {
    const auto keep = [&](const Sample& sample, std::size_t) {
      if (!errors_) errors_.emplace(model_, sample, context_);
      const std::vector<TensorData> views = original.run(sample, errors_->outputs());
      wanted_.push_back(views);
      held_out_.push_back(sample);
    };
    if (!options_.validation.empty()) {
      const Samples samples(options_.validation, model_.graph.inputs);
      protect(samples.files());
      samples.for_each(spread(std::min(samples.size(), kMostValidation), samples.size()),
                       "measuring", context_, keep);
    } else if (calibration_) {
      const std::size_t total = calibration_->size();
      const auto indexes =
          spread(std::clamp<std::size_t>(total / kHeldOutEvery, 1, kMostHeldOut), total);
      calibration_->for_each(indexes, "measuring", context_, keep);
      if (total == 1) {
        warn(
            "one sample served both to calibrate and to measure, so the error looks lower than it "
            "is; give 32 or more");
      } else {
        std::erase_if(calibration_indexes_,
                      [&](std::size_t i) { return std::ranges::binary_search(indexes, i); });
      }
    } else {
      try {
        if (const auto sample = made_up_sample(model_.graph.inputs)) keep(*sample, 0);
      } catch (const Error& error) {
        if (error.code() != ErrorCode::BadFile) throw;
        errors_.reset();
      }
      warn("{}; pass real inputs to --validation, and harmful nodes will be kept in float",
           errors_ ? "the error was measured on one made-up input"
                   : "nothing was measured, since the model does not run on made-up inputs");
    }
    if (errors_ && errors_->outputs().empty()) {
      warn("nothing was measured, since no output is a tensor of numbers");
      errors_.reset();
    }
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
    observe(model_, *calibration_, calibration_indexes_, observations_, context_);
    for (const auto& [value, node] : nodes) {
      const CalibrationData& data = observations_.histograms.at(value);
      if (std::max(-data.min(), data.max()) > kLargestHalf) overflowing_.insert(node);
    }
    place_steps();
  }

  void calibrate() {
    if (recipe_.form == Form::Half) return find_overflows();
    if (recipe_.form == Form::Static) {
      Balancer balancer(model_, placement_);
      Observations channels = {.channels = &balancer.statistics()};
      observe(model_, *calibration_, calibration_indexes_, channels, context_);
      balancer.apply(model_, context_);
      place_steps();
    }
    observations_.add_histograms(placement_.ranged_values());
    for (const Step& step : placement_.steps) {
      // Shared weights are rounded once, for all of their readers.
      if (step.form != recipe_.form || !step.layer || step.layer->shares_weights) continue;
      observations_.moments.try_emplace(step.node, *step.layer, blas::is_available());
    }
    observe(model_, *calibration_, calibration_indexes_, observations_, context_);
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
    observations_ = {};
  }

  [[nodiscard]] Model build(const Choice& choice) const {
    return rewrite(model_, placement_, weights_[choice.feedback ? 1 : 0], params_[choice.method],
                   choice.in_float);
  }

  [[nodiscard]] OutputErrors measure(const Session& session) const {
    OutputErrors errors = *errors_;
    for (std::size_t i = 0; i < held_out_.size(); ++i)
      errors.add(wanted_[i], session.run(held_out_[i], errors.outputs()));
    return errors;
  }

  double error_of(const Choice& choice) {
    if (!errors_) return 0;
    const auto [entry, is_new] = measured_.try_emplace(choice);
    if (is_new) entry->second = measure(Session(image_of(build(choice)), context_)).worst();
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
    for (std::size_t method = 0; errors_ && method < methods; ++method) {
      consider({method, can_feed_back_});
      report_progress(context_, {"choosing ranges", method + 1, methods});
    }
    if (errors_ && can_feed_back_) consider({choice_.method, false});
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
    for (const Culprit& culprit : find_culprits(nodes, recipe_.error_limit, error_without)) {
      choice_.in_float.insert(culprit.node);
      harms_[culprit.node] = culprit.error;
    }
    if (!nodes.empty() && choice_.in_float.size() == nodes.size()) {
      warn(
          "every node stayed in float to meet the error limit; a higher --max-error would allow "
          "some");
    }
  }

  void describe(std::size_t output_bytes) {
    Table nodes{"nodes", options_.dry_run ? "Plan" : "", {}};
    Table in_float{"in_float", "Kept in float", {}};
    std::map<std::pair<Form, std::string>, std::size_t> forms;
    for (const Step& step : placement_.steps) {
      if (step.passes_codes) continue;
      const bool is_culprit = harms_.contains(step.node);
      const Form form = is_culprit ? Form::Float : step.form;
      const std::string reason =
          is_culprit ? fmt::format("quantizing it alone gives an output error of {:.2f}%",
                                   100 * harms_.at(step.node))
                     : step.reason;
      Record record = {text_field("name", "node", step.node), text_field("op", "operator", step.op),
                       text_field("reason", "why", reason)};
      if (form == Form::Float)
        in_float.rows.push_back(record);
      else
        ++forms[{form, reason}];
      record.insert(record.begin() + 2, text_field("form", "form", form_name(form)));
      const LayerWeights& weights = weights_[choice_.feedback ? 1 : 0];
      record.push_back({"weight_error", "", {}});
      if (!is_culprit && weights.contains(step.node))
        record.back().value = weights.at(step.node)->error.relative_rmse();
      nodes.rows.push_back(std::move(record));
    }
    Table totals{"forms", "Quantized", {}};
    for (const auto& [key, count] : forms) {
      totals.rows.push_back({text_field("form", "form", form_name(key.first)),
                             count_field("nodes", "nodes", count),
                             text_field("reason", "why", key.second)});
    }
    report_.tables.insert(report_.tables.end(), {nodes, totals, in_float});
    const std::size_t input_bytes = total_size(model_.files);
    report_.summary = {
        text_field("input", "input", options_.input),
        text_field("output", options_.dry_run ? "would write" : "output", options_.output.string()),
        text_field("scheme", "", recipe_.scheme),
        text_field("form", "scheme", form_name(recipe_.form)),
        {"dry_run", "", options_.dry_run},
        bytes_field("input_bytes", "input size", input_bytes),
        bytes_field("output_bytes", "output size", output_bytes),
        {"compression", "times smaller",
         static_cast<double>(input_bytes) / static_cast<double>(output_bytes)},
        method_field(choice_),
        {"error_feedback", can_feed_back_ ? "error feedback" : "", choice_.feedback},
        count_field("calibration_samples", calibration_ ? "calibrated on" : "",
                    calibration_indexes_.size()),
        count_field("held_out_samples", has_real_samples() ? "measured on" : "",
                    has_real_samples() ? held_out_.size() : 0),
        {"error_limit", has_real_samples() ? "error limit" : "", recipe_.error_limit, Unit::Share}};
  }

  void report_accuracy(const Session& original, const Session& quantized) {
    const OutputErrors errors = measure(quantized);
    report_.tables.push_back(errors.table());
    report_.summary.push_back({"output_error", "output error", errors.worst(), Unit::Share});
    if (errors.worst() > recipe_.error_limit) {
      warn("the output error of {:.3g}% is over the limit of {:g}%", 100 * errors.worst(),
           100 * recipe_.error_limit);
    }
    report_speed(original, quantized, held_out_[0], errors.outputs(), report_);
  }

  const QuantizeFileOptions& options_;
  const Context& context_;
  Recipe recipe_;
  Report report_ = {.command = "quantize"};
  Model model_;

  std::optional<Samples> calibration_;
  std::vector<std::size_t> calibration_indexes_;
  std::vector<Sample> held_out_;
  /// The float model's outputs for each of those.
  std::vector<std::vector<TensorData>> wanted_;
  /// With no samples added. Empty if nothing can be measured.
  std::optional<OutputErrors> errors_;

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
  std::map<std::string, double> harms_;
};

}  // namespace

Report quantize_model(const QuantizeFileOptions& options, const Context& context) {
  return Job(options, context).run();
}

}  // namespace bitlathe::onnx
