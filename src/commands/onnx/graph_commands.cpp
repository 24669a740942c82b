#include <algorithm>

#include "calibrate/onnx/observe.h"
#include "calibrate/onnx/output_errors.h"
#include "calibrate/onnx/sessions.h"
#include "commands/driver.h"
#include "commands/onnx/graph_commands.h"
#include "core/fail.h"
#include "core/sizes.h"
#include "files/io/input_file.h"
#include "models/onnx/open_graph.h"
#include "models/onnx/prepare.h"
#include "outputs/onnx/onnx_output.h"
#include "report/fields.h"

namespace bitlathe::onnx {
namespace {

Table value_table(const char* key, const char* title, std::span<const Value> values) {
  Table table{key, title, {}};
  for (const Value& value : values) {
    table.rows.push_back(
        {text_field("name", "name", value.name), text_field("type", "type", value.type_text())});
  }
  return table;
}

/// With a size in bits, or 0 if that is not known.
std::pair<std::string, std::size_t> stored_type(int code) {
  if (const auto dtype = dtype_of_code(code))
    return {std::string(dtype_name(*dtype)), 8 * block_bytes(*dtype)};
  if (code == 21 || code == 22) return {code == 21 ? "uint4" : "int4", 4};
  return {"ONNX type " + std::to_string(code), 0};
}

void require_data(const std::string& data, std::string_view command) {
  if (!data.empty() && data != kOwnText) return;
  fail(ErrorCode::InvalidArgument,
       "{} needs inputs to run an ONNX model on; pass --data with a .npy, .npz or .safetensors "
       "file, or a folder of them",
       command);
}

}  // namespace

Report quantize_model(const Recipe& recipe, const Context& context) {
  return drive<OnnxOutput>(recipe, context);
}

Report inspect_model(const std::string& input, const Context& context) {
  const Model model = open_model(input, {.external_data = false}, context);
  std::map<std::string, std::size_t> counts;
  std::size_t nodes = 0;
  for_each_graph(model.graph, [&](const Graph& graph) {
    nodes += graph.nodes.size();
    for (const Node& node : graph.nodes) ++counts[node.op];
  });
  Table operators{"operators", "Operators", {}};
  for (const auto& [op, count] : counts) {
    operators.rows.push_back(
        {text_field("op", "operator", op), count_field("nodes", "nodes", count)});
  }
  Table tensors{"tensors", "", {}};
  std::size_t weights = 0;
  std::size_t bytes = 0;
  for (const auto& [name, constant] : model.constants) {
    const auto [type, bits] = stored_type(constant->type);
    const std::size_t elements = saturating_product(constant->shape);
    const std::size_t size =
        bits != 0 ? divide_up(elements * bits, 8) : constant->data.as_bytes().size();
    weights += elements;
    bytes += size;
    tensors.rows.push_back({text_field("name", "tensor", name), shape_field(constant->shape),
                            text_field("type", "type", type), bytes_field("bytes", "size", size)});
  }
  return {.command = "inspect",
          .summary = {text_field("input", "input", input),
                      text_field("format", "format", "onnx"),
                      {"opset", "opset", model.original_opset},
                      count_field("node_count", "nodes", nodes),
                      count_field("weights", "weights", weights),
                      bytes_field("input_bytes", "size", total_size(model.files)),
                      bits_per_weight_field(bytes, weights),
                      {"external_data", "external data", model.files.size() > 1}},
          .tables = {operators, value_table("inputs", "Inputs", model.graph.inputs),
                     value_table("outputs", "Outputs", model.graph.outputs), tensors}};
}

Report compare_models(const CompareFilesOptions& options, const Context& context) {
  require_data(options.data, "compare");
  const Model models[] = {open_model(options.original, {}, context),
                          open_model(options.quantized, {}, context)};
  for (const auto list : {&Graph::inputs, &Graph::outputs}) {
    for (const Value& value : models[0].graph.*list) {
      if (std::ranges::count(models[1].graph.*list, value.name, &Value::name) != 0) continue;
      fail(ErrorCode::BadFile, "{} has no {} named \"{}\", so it is not a form of {}",
           options.quantized, list == &Graph::inputs ? "input" : "output", value.name,
           options.original);
    }
  }
  const Samples samples(options.data, models[0].graph.inputs);
  const Session original = seeded_session(models[0], open_original(models[0], context), context);
  const Session quantized = seeded_session(models[1], open_original(models[1], context), context);
  std::optional<OutputErrors> errors;
  Sample first;
  samples.for_each(samples.all(), "comparing", context,
                   [&](const Sample& sample, std::size_t index) {
                     if (!errors) errors.emplace(models[0], first = sample, context);
                     errors->add(index, original.run(sample, errors->outputs()),
                                 quantized.run(sample, errors->outputs()));
                   });
  errors->require_numbers();
  Report report = {.command = "compare",
                   .summary = {text_field("original", "original", options.original),
                               text_field("quantized", "quantized", options.quantized),
                               text_field("data", "run on", options.data),
                               count_field("samples", "samples", samples.size()),
                               {"output_error", "output error", errors->worst(), Unit::Share}},
                   .tables = {errors->table()},
                   .warnings = errors->warnings(kUsualErrorLimit)};
  append(report.summary, compared_sizes(total_size(models[0].files), total_size(models[1].files)));
  report_speed(original, quantized, first, errors->outputs(), report);
  return report;
}

NamedStatistics gather_statistics(const CalibrateFileOptions& options, const Context& context) {
  require_data(options.data, "calibrate");
  if (options.inputs.size() != 1)
    fail(ErrorCode::InvalidArgument, "calibrate takes one ONNX model at a time");
  Model model = open_model(options.inputs[0], {.least_opset = kInt8Opset}, context);
  const Samples samples(options.data, model.graph.inputs);
  refuse_to_replace(model.files, options.output);
  refuse_to_replace(samples.files(), options.output);
  prepare(model, context);
  const Placement placement =
      place(model, Form::Static, [](const Node&, const Layer*) { return ""; });
  Observations observations;
  observations.add_histograms(placement.ranged_values(),
                              options.bins != 0 ? options.bins : CalibrationOptions().num_bins);
  observe(model, samples, samples.all(), observations, context);
  return {std::make_move_iterator(observations.histograms.begin()),
          std::make_move_iterator(observations.histograms.end())};
}

}  // namespace bitlathe::onnx
