#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <optional>

#include "bitlathe/quantize.h"
#include "codecs/codec.h"
#include "commands/language_commands.h"
#include "commands/onnx/graph_commands.h"
#include "commands/options.h"
#include "commands/run_command.h"
#include "core/fail.h"
#include "core/parallel.h"
#include "engine/execute.h"
#include "engine/strips.h"
#include "files/io/paths.h"
#include "files/stored/decoded.h"
#include "files/tensor_file/statistics_file.h"
#include "models/open_tensors.h"
#include "report/fields.h"

namespace bitlathe {
namespace {

void merge_into(NamedStatistics& all, const std::string& name, const CalibrationData& data) {
  if (const auto [place, is_new] = all.try_emplace(name, data); !is_new) place->second.merge(data);
}

void add_tensors(const TensorFile& file, const CalibrationOptions& options, NamedStatistics& all,
                 const Context& context) {
  // Integers beside floats are indexes and masks; alone, they are the data.
  const auto is_integer = [](const StoredTensor& tensor) {
    return codec_of(tensor.meta.dtype()).kind == CodecKind::Integer;
  };
  const bool has_floats = !std::ranges::all_of(file.tensors, is_integer);
  Strips strips;
  std::vector<StoredTensor> tensors;
  for (const StoredTensor& tensor : file.tensors) {
    if (!has_floats || !is_integer(tensor)) strips.add(tensors.emplace_back(as_f32(tensor)));
  }
  struct Slot {
    std::vector<float> values;
    CalibrationData data;
  };
  std::vector<Slot> slots(pipeline_slots(context));
  const Context one_thread({.threads = 1});
  const auto work = [&](const Strip& strip, std::size_t index) {
    const StoredTensor& tensor = tensors[strip.tensor];
    const std::span<const float> values = read_strip(tensor, strip, slots[index].values);
    if (options.non_finite == NonFinite::Refuse) {
      require_encodable(tensor, strip.first, values, codec_of(DType::F32));
    }
    slots[index].data = CalibrationData(options);
    slots[index].data.update(values, one_thread);
  };
  stream_strips(strips, "calibrating", context, work, [&](const Strip& strip, std::size_t index) {
    merge_into(all, tensors[strip.tensor].name, slots[index].data);
  });
}

/// A histogram takes about 32 bytes for each bin. For very many small tensors they get fewer bins,
/// so that together they are no larger than the input, or than this.
std::size_t usual_bins(std::size_t tensors, std::size_t input_bytes) {
  constexpr std::size_t kAlwaysAllowed = std::size_t{1} << 27;
  constexpr std::size_t kFewestBins = 16;
  const std::size_t each = std::min(std::max(input_bytes, kAlwaysAllowed) / 32, kMostBinsInAFile) /
                           std::max<std::size_t>(tensors, 1);
  return std::clamp(std::bit_floor(each), kFewestBins, CalibrationOptions().num_bins);
}

NamedStatistics gather(const CalibrateFileOptions& options, const Context& context) {
  if (std::ranges::any_of(options.inputs,
                          [](const auto& input) { return has_ending(input, ".onnx"); })) {
    return onnx::gather_statistics(options, context);
  }
  CalibrationOptions settings = {.non_finite =
                                     options.skip_non_finite ? NonFinite::Skip : NonFinite::Refuse};
  std::size_t bins = options.bins;
  NamedStatistics all;
  // Saved statistics first, since they may settle the bins. Each input is open only while in use.
  std::vector<std::string_view> unread;
  std::size_t most_tensors = 0;
  std::size_t input_bytes = 0;
  for (const std::string& input : options.inputs) {
    const TensorFile file = open_tensors(input, context);
    refuse_to_replace(file.files, options.output);
    if (!holds_statistics(file)) {
      unread.emplace_back(input);
      most_tensors = std::max(most_tensors, file.tensors.size());
      input_bytes += total_size(file.files);
      continue;
    }
    for (const auto& [name, data] : read_statistics(file)) {
      if (bins == 0) bins = data.options().num_bins;
      if (bins != data.options().num_bins) {
        fail(ErrorCode::BadFile, "\"{}\" in {} has {} bins, not {}; gather all with one --bins",
             name, input, data.options().num_bins, bins);
      }
      merge_into(all, name, data);
    }
  }
  settings.num_bins = bins != 0 ? bins : usual_bins(most_tensors, input_bytes);
  for (const std::string_view input : unread) {
    try {
      add_tensors(open_tensors(input, context), settings, all, context);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::NonFinite) throw;
      fail(error.code(), "{}: {}. If they are padding, --skip-non-finite leaves them out", input,
           error.what());
    }
  }
  return all;
}

Record statistics_record(const std::string& name, const CalibrationData& data) {
  if (data.num_samples() == 0) {
    fail(ErrorCode::NonFinite, "\"{}\" has no finite value, so it has no statistics", name);
  }
  return {text_field("name", "tensor", name),
          count_field("count", "values", data.num_samples()),
          count_field("skipped", "skipped", data.num_skipped()),
          {"min", "min", double{data.min()}},
          {"max", "max", double{data.max()}},
          {"mean", "mean", data.mean()},
          {"std_dev", "std dev", data.std_dev()},
          {"median", "median", double{data.percentile(50)}}};
}

Record range_record(const std::string& name, const CalibrationData& data, const RangeMethod& method,
                    const Scheme& scheme) {
  const Range range = data.range(method, scheme);
  const QuantizationParams params = choose_params({&range, 1}, scheme);
  return {text_field("name", "tensor", name),
          text_field("method", "method", method.name()),
          {"min", "from", double{range.min}},
          {"max", "to", double{range.max}},
          {"scale", "scale", double{params.scales[0]} / params.scale_divisor},
          {"zero_point", "zero point",
           std::int64_t{params.zero_points.empty() ? 0 : params.zero_points[0]}}};
}

Report calibrate_tensors(const CalibrateFileOptions& options, const Context& context) {
  const Scheme scheme = options.scheme.empty() ? Scheme() : Scheme::parse(options.scheme);
  if (codec_of(scheme.dtype).scaled == nullptr || scheme.granularity != Granularity::per_tensor()) {
    fail(ErrorCode::InvalidArgument,
         "statistics give one scale for each tensor, which {} does not take; choose a scheme such "
         "as int8, uint8 or fp8_e4m3",
         scheme.name());
  }
  std::optional<OutputFile> output;
  if (!options.output.empty()) {
    if (container_for(options.output).value_or(Container::Safetensors) != Container::Safetensors) {
      fail(ErrorCode::InvalidArgument, "statistics of tensors are saved as .safetensors, not as {}",
           options.output.string());
    }
    output.emplace(options.output);
  }
  const NamedStatistics all = gather(options, context);
  if (all.empty()) fail(ErrorCode::BadFile, "the input has no values to calibrate on");

  Table tensors{"tensors", "Statistics", {}};
  std::vector<const NamedStatistics::value_type*> entries;
  std::size_t values = 0;
  for (const auto& entry : all) {
    tensors.rows.push_back(statistics_record(entry.first, entry.second));
    entries.push_back(&entry);
    values += entry.second.num_samples();
  }
  const std::array methods = {RangeMethod::min_max(), RangeMethod::percentile(),
                              RangeMethod::std_dev(), RangeMethod::entropy(), RangeMethod::mse()};
  Table ranges{"ranges", "Ranges", std::vector<Record>(entries.size() * methods.size())};
  parallel_for(context, ranges.rows.size(), 1, [&](std::size_t row, std::size_t) {
    const auto& [name, data] = *entries[row / methods.size()];
    ranges.rows[row] = range_record(name, data, methods[row % methods.size()], scheme);
  });
  Report report = {
      .command = "calibrate",
      .summary = {text_field("input", "input", options.inputs.front()),
                  count_field("input_count", options.inputs.size() > 1 ? "inputs in all" : "",
                              options.inputs.size()),
                  text_field("scheme", "scheme", scheme.name()),
                  count_field("values", "values", values),
                  count_field("bins", "bins", all.begin()->second.options().num_bins),
                  {"output", "", {}}}};
  report.tables.push_back(std::move(tensors));
  report.tables.push_back(std::move(ranges));
  if (output) {
    output->write(0, statistics_bytes(all));
    output->commit();
    report.summary.back() = text_field("output", "output", options.output.string());
  }
  if (!options.data.empty()) report.summary.push_back(text_field("data", "run on", options.data));
  return report;
}

}  // namespace

Report calibrate_file(const CalibrateFileOptions& options, const Context& context) {
  // An ONNX model gives statistics of tensors too.
  const bool runs_on_text =
      !options.data.empty() && (options.inputs.empty() || !has_ending(options.inputs[0], ".onnx"));
  check_text_options(options, runs_on_text);
  const auto calibrate = runs_on_text ? calibrate_language_model : calibrate_tensors;
  return run_command([&] { return calibrate(options, context); });
}

}  // namespace bitlathe
