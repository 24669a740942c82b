#include "calibrate/onnx/output_errors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <cmath>

#include "codecs/codec.h"
#include "core/fail.h"
#include "core/sizes.h"
#include "models/onnx/model_file.h"
#include "report/fields.h"

namespace bitlathe::onnx {
namespace {

/// The Concat nodes whose results reach `output` with nothing but their layout changed.
std::vector<const Node*> joins_before(const std::string& output, const Links& links) {
  std::vector<const Node*> joins;
  std::set<const Node*> seen;
  for (Names values = {output}; !values.empty();) {
    const Node* node = links.producer(values.back());
    values.pop_back();
    if (node == nullptr || node->inputs.empty() || !seen.insert(node).second) continue;
    if (node->is("Identity Reshape Transpose Squeeze Unsqueeze")) values.push_back(node->inputs[0]);
    if (node->op != "Concat") continue;
    joins.push_back(node);
    values.insert(values.end(), node->inputs.begin(), node->inputs.end());
  }
  return joins;
}

/// Such as "boxes[:, 0:4]".
std::string indexed(const std::string& name, std::size_t axis, const std::string& index) {
  Names slices(axis, ":");
  slices.push_back(index);
  return fmt::format("{}[{}]", name, fmt::join(slices, ", "));
}

double error_share(const ErrorMeasures& measures, std::size_t differing, bool is_discrete) {
  if (differing == 0) return 0;
  if (is_discrete) return static_cast<double>(differing) / static_cast<double>(measures.count());
  return std::isnan(measures.relative_rmse()) ? INFINITY : measures.relative_rmse();
}

}  // namespace

OutputErrors::OutputErrors(const Model& model, const Sample& sample, const Context& context) {
  const Links links(model);
  std::vector<std::vector<const Node*>> joins;
  std::set<std::string> needed;
  for (const Value& output : model.graph.outputs) {
    if (!output.dtype) {
      unmeasured_.push_back(output.name);
      continue;
    }
    outputs_.push_back(output.name);
    joins.push_back(joins_before(output.name, links));
    for (const Node* join : joins.back()) {
      needed.insert(output.name);
      needed.insert(join->inputs.begin(), join->inputs.end());
    }
  }
  Sample values;
  if (const Names names(needed.begin(), needed.end()); !names.empty()) {
    std::vector<TensorData> results =
        Session(image_of(with_outputs(model, names)), context).run(sample, names);
    for (std::size_t i = 0; i < names.size(); ++i) values[names[i]] = std::move(results[i]);
  }
  for (std::size_t i = 0; i < outputs_.size(); ++i) {
    parts_.push_back({i, outputs_[i]});
    for (const Node* join : joins[i]) add_parts(i, values.at(outputs_[i]).shape(), *join, values);
  }
}

void OutputErrors::add_parts(std::size_t output, const Shape& shape, const Node& join,
                             const Sample& values) {
  const auto rank = static_cast<std::int64_t>(values.at(join.inputs[0]).shape().size());
  const std::size_t joined = (join.integer("axis", 0) + rank) % rank;
  std::size_t length = 0;
  for (const std::string& input : join.inputs) length += values.at(input).shape()[joined];
  // The axis may have moved since. It is taken to be the last of its length.
  std::size_t axis = joined;
  if (axis >= shape.size() || shape[axis] != length) {
    const auto found = std::find(shape.rbegin(), shape.rend(), length);
    if (found == shape.rend()) return;
    axis = shape.rend() - found - 1;
  }
  std::size_t end = 0;
  for (const std::string& input : join.inputs) {
    const std::size_t begin = std::exchange(end, end + values.at(input).shape()[joined]);
    const std::string name = indexed(outputs_[output], axis, fmt::format("{}:{}", begin, end));
    if (begin == end || end - begin == length || std::ranges::count(parts_, name, &Part::name) != 0)
      continue;
    parts_.push_back({output, name, axis, begin, end, length});
  }
}

void OutputErrors::add(std::size_t sample, std::span<const TensorData> wanted,
                       std::span<const TensorData> found) {
  std::vector<float> original;
  std::vector<float> restored;
  ++samples_;
  for (Part& part : parts_) {
    const Shape& shape = wanted[part.output].shape();
    const bool is_reshaped = found[part.output].shape() != shape;
    part.is_discrete = codec_of(wanted[part.output].dtype()).kind != CodecKind::Float;
    if (part.length == 0) {
      original = wanted[part.output].iter<float>();
      restored = found[part.output].iter<float>();
      part.wanted_length += static_cast<double>(original.size());
      part.found_length += static_cast<double>(restored.size());
      part.reshaped_samples += is_reshaped ? 1 : 0;
      if (!is_reshaped && !part.is_discrete) part.add_columns(shape, original, restored);
    }
    if (is_reshaped) continue;
    std::size_t period = original.size();
    std::size_t first = 0;
    std::size_t count = period;
    if (part.length != 0) {
      if (part.axis >= shape.size() || shape[part.axis] != part.length) continue;
      const std::size_t inner = saturating_product(std::span(shape).subspan(part.axis + 1));
      period = inner * part.length;
      first = inner * part.begin;
      count = inner * (part.end - part.begin);
    }
    std::vector<float> pairs[2];
    for (; first < original.size(); first += period) {
      for (std::size_t i = first; i < first + count; ++i) {
        // Where the float model gives no number, as at padding, there is nothing to keep.
        if (!std::isfinite(original[i])) continue;
        pairs[0].push_back(original[i]);
        pairs[1].push_back(restored[i]);
      }
    }
    if (const double error = part.add(pairs[0], pairs[1]); error > part.worst_sample_error) {
      part.worst_sample = sample;
      part.worst_sample_error = error;
    }
  }
}

double OutputErrors::Part::add(std::span<const float> original, std::span<const float> restored) {
  std::size_t changed = 0;
  for (std::size_t i = 0; i < original.size(); ++i) changed += original[i] != restored[i] ? 1 : 0;
  ErrorMeasures own;
  own.add(original, restored);
  measures.merge(own);
  differing += changed;
  return error_share(own, changed, is_discrete);
}

void OutputErrors::Part::add_columns(const Shape& shape, std::span<const float> original,
                                     std::span<const float> restored) {
  constexpr std::size_t kMostColumns = 4096;
  // Classes are on the last axis, or on the one after the batch.
  for (std::size_t at = 1; measures.count() == 0 && columns.size() < 2 && at < shape.size(); ++at) {
    if ((at == 1 || at + 1 == shape.size()) && shape[at] > 1 && shape[at] <= kMostColumns)
      columns.push_back({at, std::vector<double>(shape[at]), std::vector<double>(shape[at])});
  }
  std::erase_if(columns, [&](const Columns& it) {
    return it.axis >= shape.size() || shape[it.axis] != it.total.size();
  });
  for (Columns& sums : columns) {
    const std::size_t inner = saturating_product(std::span(shape).subspan(sums.axis + 1));
    for (std::size_t i = 0; i < original.size(); ++i) {
      if (!std::isfinite(original[i])) continue;
      const std::size_t column = i / inner % sums.total.size();
      const double value = original[i];
      sums.lost[column] += (value - restored[i]) * (value - restored[i]);
      sums.total[column] += value * value;
    }
  }
}

double OutputErrors::Part::error() const {
  return std::max(error_share(measures, differing, is_discrete),
                  std::abs(found_length - wanted_length) / std::max(wanted_length, 1.0));
}

OutputErrors::Worst OutputErrors::Part::worst_column() const {
  Worst worst;
  for (const Columns& sums : columns) {
    for (std::size_t i = 0; i < sums.total.size(); ++i) {
      const double share = std::sqrt(sums.lost[i] / sums.total[i]);
      if (sums.total[i] != 0 && share > worst.error)
        worst = {indexed(name, sums.axis, std::to_string(i)), share, sums.total.size()};
    }
  }
  return worst;
}

std::vector<std::string> OutputErrors::warnings(double limit) const {
  // Among many, some column is always near zero, and its relative error means little.
  constexpr std::size_t kFewColumns = 32;
  std::vector<std::string> texts;
  for (const std::string& name : unmeasured_)
    texts.push_back(fmt::format("\"{}\" is not measured, since it is no tensor of numbers", name));
  for (const Part& part : parts_) {
    if (part.has_no_number()) {
      texts.push_back(fmt::format(
          "\"{}\" is not measured, since the float model gives only NaN or infinity there",
          part.name));
    }
    if (part.reshaped_samples != 0) {
      texts.push_back(fmt::format(
          "\"{}\" changes its shape on {} of {} samples, whose values cannot be compared; its "
          "total "
          "length changes by {:.3g}%",
          part.name, part.reshaped_samples, samples_,
          100 * (part.found_length - part.wanted_length) / std::max(part.wanted_length, 1.0)));
    }
    const Worst column = part.worst_column();
    if (column.among <= kFewColumns && column.error > std::max(limit, 3 * worst())) {
      texts.push_back(fmt::format("{} has an error of {:.3g}%, which larger columns hide",
                                  column.name, 100 * column.error));
    }
  }
  return texts;
}

bool OutputErrors::measures_nothing() const {
  return std::ranges::all_of(parts_,
                             [](const Part& it) { return it.length != 0 || it.has_no_number(); });
}

void OutputErrors::require_numbers() const {
  if (!measures_nothing()) return;
  fail(ErrorCode::BadFile, "nothing can be measured, since {}",
       outputs_.empty() ? "no output is a tensor of numbers"
                        : "the float model's outputs are NaN or infinite on every sample; check "
                          "that the samples are finite, and prepared as the model takes them");
}

double OutputErrors::worst() const {
  double worst = 0;
  for (const Part& part : parts_) worst = std::max(worst, part.error());
  return worst;
}

Table OutputErrors::table() const {
  Table table{"outputs", "Outputs", {}};
  for (const Part& part : parts_) {
    Record record = {text_field("name", "output", part.name),
                     {"error", "error", part.error(), Unit::Share}};
    for (Field& field : error_fields(part.measures)) {
      if (field.unit != Unit::Decibels) field.label.clear();
      record.push_back(std::move(field));
    }
    const Worst column = part.worst_column();
    Record hidden = {text_field("worst_column", "worst column", column.name),
                     {"worst_column_error", "its error", column.error, Unit::Share},
                     count_field("worst_sample", "worst sample", part.worst_sample),
                     {"worst_sample_error", "its error", part.worst_sample_error, Unit::Share}};
    if (column.name.empty()) hidden[0].value = hidden[1].value = {};
    if (part.worst_sample_error < 0) hidden[2].value = hidden[3].value = {};
    append(record, hidden);
    table.rows.push_back(std::move(record));
  }
  return table;
}

void report_speed(const Session& original, const Session& quantized, const Sample& sample,
                  const Names& outputs, Report& report) {
  using Clock = std::chrono::steady_clock;
  constexpr auto kBudget = std::chrono::milliseconds(500);
  constexpr int kFewestRounds = 3;
  constexpr int kMostRounds = 100;
  // They take turns, and each keeps its best: other load on the machine only ever adds time.
  double seconds[2] = {INFINITY, INFINITY};
  const auto end = Clock::now() + kBudget;
  for (int round = 0; round < kFewestRounds || (round < kMostRounds && Clock::now() < end);
       ++round) {
    for (const int i : {0, 0, 1, 1}) {
      const auto start = Clock::now();
      static_cast<void>((i == 0 ? original : quantized).run(sample, outputs));
      seconds[i] =
          std::min(seconds[i], std::chrono::duration<double>(Clock::now() - start).count());
    }
  }
  append(report.summary, {{"original_run_seconds", "a run before", seconds[0], Unit::Seconds},
                          {"quantized_run_seconds", "a run after", seconds[1], Unit::Seconds},
                          {"speedup", "times faster", seconds[0] / seconds[1]}});
  if (seconds[1] >= seconds[0]) {
    report.warnings.push_back(fmt::format(
        "the quantized model is not faster on this CPU: a run takes {:.3g} ms, against {:.3g} ms",
        1000 * seconds[1], 1000 * seconds[0]));
  }
}

}  // namespace bitlathe::onnx
