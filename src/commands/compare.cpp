#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <utility>

#include "commands/command_line.h"
#include "commands/language_commands.h"
#include "commands/onnx/graph_commands.h"
#include "commands/options.h"
#include "commands/run_command.h"
#include "core/fail.h"
#include "core/parallel.h"
#include "engine/strips.h"
#include "files/io/json.h"
#include "files/io/paths.h"
#include "files/stored/decoded.h"
#include "files/tensor_file/tensor_file.h"
#include "models/compressed_tensors/experts.h"
#include "models/open_tensors.h"
#include "models/smoothing.h"
#include "report/fields.h"
#include "report/several_files.h"
#include "tensor/scaled_tiles.h"

namespace bitlathe {
namespace {

struct TensorPair {
  const StoredTensor* original;
  const StoredTensor* quantized;
};

struct Matching {
  std::vector<TensorPair> pairs;
  Table unmatched = {"unmatched", "In one file alone", {}};
};

Matching match(const TensorFile& original, const TensorFile& quantized) {
  Matching matching;
  // The one tensor of a .npy has no name to go by.
  if (original.tensors.size() == 1 && quantized.tensors.size() == 1 &&
      (original.container == Container::Npy || quantized.container == Container::Npy)) {
    matching.pairs = {{original.tensors.data(), quantized.tensors.data()}};
    return matching;
  }
  const auto note = [&](const StoredTensor& tensor, std::string_view file) {
    matching.unmatched.rows.push_back(
        {text_field("name", "tensor", tensor.name), text_field("only_in", "only in", file)});
  };
  std::unordered_map<std::string_view, const StoredTensor*> left;
  for (const StoredTensor& tensor : quantized.tensors) left.emplace(tensor.name, &tensor);
  for (const StoredTensor& tensor : original.tensors) {
    if (const auto found = left.extract(tensor.name)) {
      matching.pairs.push_back({&tensor, found.mapped()});
    } else {
      note(tensor, "original");
    }
  }
  for (const StoredTensor& tensor : quantized.tensors) {
    if (left.contains(tensor.name)) note(tensor, "quantized");
  }
  return matching;
}

std::size_t count_clipped(const StoredTensor& quantized, Tile tile, const float* original,
                          const float* restored) {
  if (!quantized.params) return 0;
  const ScaleLayout layout(quantized.meta.shape(), quantized.params->granularity);
  const auto [first, end] = layout.scales_of(tile);
  const QuantizationParams params = quantized.params->read(quantized, first, end);
  return ScaleWindow{*codec_of(quantized.meta.dtype()).scaled, layout, params, first}.count_clipped(
      tile, original, restored);
}

std::vector<ErrorMeasures> measure(std::span<const TensorPair> pairs, const Context& context) {
  Strips strips;
  std::vector<StoredTensor> originals;
  std::vector<StoredTensor> restored;
  for (const auto& [original, quantized] : pairs) {
    if (original->meta.shape() != quantized->meta.shape()) {
      fail(ErrorCode::ShapeMismatch,
           "\"{}\" has shape {} in one file and {} in the other; compare a file with its own "
           "original",
           original->name, original->meta.shape(), quantized->meta.shape());
    }
    originals.push_back(as_f32(*original));
    restored.push_back(as_f32(*quantized));
    strips.add(original->rows_per_read > quantized->rows_per_read ? *original : *quantized);
  }
  struct Slot {
    std::vector<float> original;
    std::vector<float> restored;
    ErrorMeasures measures;
  };
  std::vector<Slot> slots(pipeline_slots(context));
  std::vector<ErrorMeasures> measures(pairs.size());
  const auto work = [&](const Strip& strip, std::size_t index) {
    Slot& slot = slots[index];
    const auto xs = read_strip(originals[strip.tensor], strip, slot.original);
    const auto ys = read_strip(restored[strip.tensor], strip, slot.restored);
    slot.measures = {};
    slot.measures.add(xs, ys);
    slot.measures.add_clipped(count_clipped(*pairs[strip.tensor].quantized,
                                            {strip.first, strip.count}, xs.data(), ys.data()));
  };
  stream_strips(strips, "comparing", context, work, [&](const Strip& strip, std::size_t index) {
    measures[strip.tensor].merge(slots[index].measures);
  });
  return measures;
}

/// Errors are measured in f32, which has too few digits for some plain types.
bool differ_beyond_f32(const StoredTensor& a, const StoredTensor& b) {
  const Codec& codec = codec_of(a.meta.dtype());
  return a.meta == b.meta && codec.is_plain() && codec.dtype != DType::F32 &&
         codec.block_bytes >= sizeof(float) && !hold_the_same(a, b);
}

bool is_checkpoint(const TensorFile& file) {
  return file.container == Container::Safetensors &&
         is_present(file.files[0].parent_path() / "config.json");
}

/// A smoothed file's weights are compared with the original's as they were just before rounding.
void match_smoothing(TensorFile& original, TensorFile& quantized, const Context& context) {
  if (original.container != Container::Gguf && !is_checkpoint(original)) return;
  const bool is_gguf = quantized.container == Container::Gguf;
  if (!is_gguf &&
      !(is_checkpoint(quantized) && quantized.metadata.contains(std::string(kSmoothedKey))))
    return;
  const GgufModel written = open_language_model(quantized.files[0].string(), context);
  if (!is_marked_smoothed(written.metadata)) return;
  const GgufModel model = open_language_model(original.files[0].string(), context);
  original.tensors = SmoothedTensors(model, find_smoothing(model, written, context)).tensors;
  quantized.tensors = written.tensors;
}

/// A checkpoint's experts may be fused in the original alone.
void match_experts(TensorFile& original, const TensorFile& quantized) {
  if (!is_checkpoint(original) || !is_checkpoint(quantized) ||
      std::ranges::any_of(quantized.tensors, is_expert_stack))
    return;
  const Json config = Json::read(original.files[0].parent_path() / "config.json");
  split_experts(config["model_type"].text_or(""), original.tensors);
}

/// The files' tensors are changed to suit each other. `outcomes` may be null.
Report compare_pair(const CompareFilesOptions& options, TensorFile original,
                    const std::string& name, TensorFile quantized, std::vector<Outcome>* outcomes,
                    const Context& context) {
  for (const TensorFile* file : {&original, &quantized}) {
    if (options.data.empty() || file->container == Container::Gguf || is_checkpoint(*file))
      continue;
    fail(ErrorCode::InvalidArgument,
         "--data runs two models, and {} holds only tensors; leave it out to compare those",
         file->files[0].string());
  }
  match_experts(original, quantized);
  match_smoothing(original, quantized, context);
  Matching matching = match(original, quantized);
  if (matching.pairs.empty() && quantized.container == Container::Gguf && is_checkpoint(original)) {
    // Under GGUF's names, and in its order of rows.
    original.tensors = open_language_model(original.files[0].string(), context).tensors;
    matching = match(original, quantized);
  }
  if (matching.pairs.empty()) {
    fail(ErrorCode::BadFile,
         "{} and {} have no tensor name in common; `bitlathe inspect` lists the names",
         options.original, name);
  }
  Report report = {.command = "compare"};
  // quantize copies what it cannot decode.
  const std::size_t copied = std::erase_if(matching.pairs, [](const TensorPair& pair) {
    return !can_decode(pair.original->meta.dtype()) &&
           hold_the_same(*pair.original, *pair.quantized);
  });
  const std::vector<ErrorMeasures> measures = measure(matching.pairs, context);

  Table tensors{"tensors", "Tensors", {}};
  ErrorMeasures overall;
  TypeTotals totals;
  std::size_t identical = copied;
  for (std::size_t i = 0; i < measures.size(); ++i) {
    const auto& [before, after] = matching.pairs[i];
    const DType dtype = stored_type(*after);
    const std::size_t bytes = stored_size(*after);
    totals.add(dtype, after->meta.numel(), bytes);
    if (outcomes != nullptr) {
      outcomes->push_back({*before, after->packed ? std::nullopt : std::optional(*after), dtype,
                           bytes, measures[i]});
    }
    tensors.rows.push_back(
        tensor_fields(before->name, before->meta.shape(), stored_type(*before), dtype, bytes));
    append(tensors.rows.back(), error_fields(measures[i]));
    if (measures[i].max_error() == 0 && differ_beyond_f32(*before, *after)) {
      report.warnings.push_back(
          fmt::format("\"{}\" differs, by less than float32 can show", before->name));
    } else if (measures[i].max_error() == 0) {
      ++identical;
    }
    // As in the report of quantize, tensors that were copied would flatter the figure.
    if (measures[i].max_error() != 0 || stored_type(*before) != dtype) {
      overall.merge(measures[i]);
    }
    if (!std::isfinite(measures[i].max_error())) {
      report.warnings.push_back(
          fmt::format("\"{}\" has NaN or infinity in one file and not in the other", before->name));
    }
  }
  if (const std::size_t count = matching.unmatched.rows.size(); count != 0) {
    report.warnings.push_back(fmt::format("{} tensors are in one file alone", count));
  }
  report.summary = {text_field("original", "original", options.original),
                    text_field("quantized", "quantized", name),
                    count_field("compared", "tensors compared", measures.size() + copied),
                    count_field("identical", "identical", identical),
                    count_field("weights", "weights", totals.weights())};
  append(report.summary, compared_sizes(total_size(original.files), total_size(quantized.files)));
  report.summary.push_back(bits_per_weight_field(totals.bytes(), totals.weights()));
  append(report.summary, error_fields(overall));
  report.tables = list_tables(std::move(tensors), totals.table(), std::move(matching.unmatched));
  return report;
}

Report compare_tensors(const CompareFilesOptions& options, std::span<const std::string> names,
                       const Context& context) {
  const TensorFile original = open_tensors(options.original, context);
  std::vector<TensorFile> files;
  for (const std::string& name : names) files.push_back(open_tensors(name, context));
  const bool locates_loss = is_web_page(options.report) && names.size() == 1;
  std::vector<Outcome> outcomes;
  std::vector<Report> reports(names.size());
  for (std::size_t i = 0; i < names.size(); ++i) {
    reports[i] = compare_pair(options, original, names[i], files[i],
                              locates_loss ? &outcomes : nullptr, context);
  }
  if (!options.data.empty()) compare_language_models(options, names, outcomes, context, reports);
  if (locates_loss) diagnose(outcomes, Advice::Overrides, context, reports.front());
  return names.size() == 1 ? std::move(reports.front()) : merge_reports(reports);
}

}  // namespace

Report compare_files(const CompareFilesOptions& options, const Context& context) {
  std::vector<std::string> names = options.others;
  names.insert(names.begin(), options.quantized);
  std::vector<std::filesystem::path> inputs(names.begin(), names.end());
  inputs.emplace_back(options.original);
  const bool has_onnx =
      std::ranges::any_of(inputs, [](const auto& path) { return has_ending(path, ".onnx"); });
  if (has_onnx && names.size() > 1)
    fail(ErrorCode::InvalidArgument, "ONNX models are compared one pair at a time");
  check_text_options(options, !has_onnx && !options.data.empty());
  inputs.emplace_back(options.data);
  const auto compare = [&] {
    return has_onnx ? onnx::compare_models(options, context)
                    : compare_tensors(options, names, context);
  };
  return run_command(compare, {options.report, inputs, command_line(options)});
}

}  // namespace bitlathe
