#include "calibrate/scaled_pass.h"

#include <fmt/format.h>

#include <algorithm>
#include <mutex>
#include <optional>
#include <set>

#include "calibrate/tensor_rounder.h"
#include "core/checksum.h"
#include "core/parallel.h"
#include "core/text.h"
#include "engine/execute.h"
#include "rounding/error_feedback.h"
#include "rounding/scaled_quantizer.h"

namespace bitlathe {
namespace {

/// Saved beside a tensor's bytes.
struct ScaledNote {
  Coverage coverage;
  float largest_input;
  FeedbackFactor::Quality quality;
};

std::string scaled_piece(const ScaledJob& job) {
  const ScaleRule& rule = job.tensor->scales->rule;
  const std::string key =
      fmt::format("{} {} {} {} {}", job.tensor->source->name, rule.scheme.name(),
                  dtype_name(rule.scale_type), rule.rows_per_scale, rule.largest);
  return fmt::format("scaled.{:x}", checksum(std::as_bytes(std::span(key))));
}

std::string scaled_note_piece(const ScaledJob& job) { return scaled_piece(job) + ".note"; }

/// In the form of PlannedTensor::encoded.
std::vector<std::byte> round_scaled(const PlannedTensor& tensor, const FeedbackFactor* factor,
                                    const ColumnCosts& costs, const Context& context) {
  const StoredTensor& source = *tensor.source;
  const ScaleRule& rule = tensor.scales->rule;
  const Codec& codec = codec_of(tensor.dtype);
  const std::size_t columns = source.meta.row_length();
  const ScaleLayout whole(source.meta.shape(), rule.scheme.granularity);
  const std::size_t code_bytes = codec.row_bytes(source.meta.numel());
  const std::size_t scale_bytes = whole.scale_count() * sizeof(float);
  const bool has_zero_points = rule.scheme.mapping == Mapping::Affine;
  std::vector<std::byte> out(code_bytes + scale_bytes * (has_zero_points ? 2 : 1));

  const auto round_rows = [&](std::size_t begin, std::size_t end) {
    std::vector<float> rows;
    append_rows(source, begin, end - begin, rows);
    require_encodable(source, begin * columns, rows, codec_of(DType::F32));
    const QuantizationParams params = search_scales(rule, costs, rows);
    const ScaleLayout layout({end - begin, columns}, rule.scheme.granularity);
    const ScaleWindow window = {*codec.scaled, layout, params};
    for (std::size_t first = 0; first < rows.size(); first += kPanelRows * columns) {
      const Tile panel = {first, std::min(kPanelRows * columns, rows.size() - first)};
      std::byte* packed = &out[codec.row_bytes(begin * columns + first)];
      if (factor != nullptr) {
        round_to_scales(rule, *factor, window, panel, &rows[first], packed);
        continue;
      }
      std::vector<std::uint8_t> codes(panel.count);
      static_cast<void>(window.encode(panel, &rows[first], rule.code_rule(), codes.data()));
      pack_tile(codec, columns, panel, codes.data(), packed);
    }
    // A scale for the whole tensor is the same for all the rows.
    const std::size_t first_scale = whole.scales_of({begin * columns, 1}).first;
    if (first_scale == 0 && begin != 0) return;
    std::byte* scales = &out[code_bytes + first_scale * sizeof(float)];
    std::ranges::copy(std::as_bytes(std::span(params.scales)), scales);
    if (has_zero_points)
      std::ranges::copy(std::as_bytes(std::span(params.zero_points)), scales + scale_bytes);
  };
  parallel_for(context, source.meta.shape().front(), std::max(kPanelRows, rule.rows_per_scale),
               round_rows);
  return out;
}

/// The jobs have one matrix of one site, or no inputs at all.
void round_jobs(std::span<ScaledJob* const> jobs, const SiteInputs* inputs,
                const Calibration& calibration) {
  const Context& context = calibration.model->context();
  const ScaledJob& first = *jobs.front();
  std::optional<FeedbackFactor> factor;
  if (const auto hessian = inputs != nullptr ? inputs->hessian(first.place->matrix) : nullptr) {
    factor.emplace(*hessian, ActOrder(), context, damping_for(*first.tensor->source));
    factor->rename_columns(*first.place->columns);
  }
  const ColumnCosts costs =
      factor ? ColumnCosts(*factor) : ColumnCosts(first.tensor->source->meta.row_length());
  for (const ScaledJob* job : jobs) {
    calibration.work->save(scaled_piece(*job),
                           round_scaled(*job->tensor, factor ? &*factor : nullptr, costs, context));
    ScaledNote note = {{}, 0, factor ? factor->quality() : FeedbackFactor::Quality::Full};
    if (inputs != nullptr) note.largest_input = inputs->largest_input();
    if (inputs != nullptr && job->place->matrix == 0)
      note.coverage = inputs->coverage(job->place->weight);
    calibration.work->save<ScaledNote>(scaled_note_piece(*job), {note});
  }
}

}  // namespace

RoundingSummary round_scaled_tensors(std::span<ScaledJob> jobs, const Calibration& calibration,
                                     std::vector<std::string>& warnings) {
  const WorkFolder& work = *calibration.work;
  const Context& context = calibration.model->context();
  // By the names of their weights in the model that runs.
  std::map<std::string, std::vector<ScaledJob*>> left;
  std::size_t resumed = 0;
  for (ScaledJob& job : jobs) {
    if (work.has(scaled_note_piece(job)) && work.has(scaled_piece(job))) {
      ++resumed;
    } else {
      left[job.place != nullptr ? job.place->weight : ""].push_back(&job);
    }
  }
  announce_resuming(resumed, jobs.size(), context);

  const TextChunks& text = calibration.text.chunks;
  const auto graph = calibration.model->trace(text, text.front().size());
  std::vector<std::string> names;
  names.reserve(left.size());
  for (const auto& [name, waiting] : left) names.push_back(name);
  visit_sites(calibration, *graph, sites_of(*graph, names), [&](const SiteInputs& inputs) {
    // Those that can share a factor.
    std::map<std::pair<std::size_t, std::vector<std::size_t>>, std::vector<ScaledJob*>> alike;
    for (const std::string& weight : inputs.site().weights) {
      for (ScaledJob* job : std::exchange(left[weight], {}))
        alike[{job->place->matrix, *job->place->columns}].push_back(job);
    }
    std::vector<std::vector<ScaledJob*>> groups;
    groups.reserve(alike.size());
    for (auto& [key, group] : alike) groups.push_back(std::move(group));
    for_each_on_workers(
        context, {}, groups.size(), calibration.resources.rounders,
        [&](std::size_t i, std::size_t) { round_jobs(groups[i], &inputs, calibration); });
  });
  for (const auto& [name, unreached] : left) {
    for (ScaledJob* job : unreached) round_jobs({&job, 1}, nullptr, calibration);
  }

  Coverage coverage;
  for (ScaledJob& job : jobs) {
    const ScaledNote note = work.require<ScaledNote>(scaled_note_piece(job)).front();
    job.tensor->encoded = work.path() / scaled_piece(job);
    job.largest_input = note.largest_input;
    coverage.add(note.coverage);
    warn_of_quality(note.quality, job.tensor->source->name, warnings);
  }
  std::ranges::copy(calibration.text.warnings, std::back_inserter(warnings));
  coverage.warn(warnings);
  return {coverage, resumed};
}

std::map<std::size_t, CacheRange> measure_caches(const Calibration& calibration) {
  std::map<std::size_t, CacheRange> ranges;
  std::mutex mutex;
  const auto see = [&](std::string_view cache, std::span<const float> values) {
    const bool holds_keys = cache.starts_with("cache_k_l");
    const auto layer = parse_number<std::size_t>(cache.substr(cache.rfind('l') + 1));
    const Range range = range_of(values);
    if (!layer || !is_finite(range) || !(holds_keys || cache.starts_with("cache_v_l"))) return;
    const std::scoped_lock lock(mutex);
    float& largest = holds_keys ? ranges[*layer].keys : ranges[*layer].values;
    largest = std::max(largest, largest_magnitude(range));
  };
  const StageHooks hooks = {.see_cached = see};
  const RunnableModel& model = *calibration.model;
  const TextChunks& text = calibration.text.chunks;
  const auto graph = model.trace(text, text.front().size());
  LayerRunner runner(model, *graph, text.size(), calibration.resources, &hooks);
  while (!runner.at_last_stage()) {
    report_progress(model.context(), {"measuring caches", runner.stage(), graph->stages().size()});
    runner.advance(model.load(*graph, runner.stage()), Kernels::Fast);
  }
  return ranges;
}

}  // namespace bitlathe
