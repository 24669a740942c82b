#include "calibrate/parts.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <iterator>
#include <sstream>

#include "calibrate/smoothing_pass.h"
#include "core/fail.h"

namespace bitlathe {
namespace {

/// Written as its members, with spaces between.
struct WorkPart {
  std::uint64_t fingerprint;
  std::uint64_t model;
  /// Chunks if there are `depths`, and otherwise stages.
  Interval range;
  std::vector<std::size_t> depths = {};

  [[nodiscard]] std::string text() const {
    return fmt::format("{} {} {} {} {}", fingerprint, model, range.first, range.end,
                       fmt::join(depths, " "));
  }

  static WorkPart parse(std::string_view text) {
    WorkPart part = {};
    std::istringstream words{std::string(text)};
    if (!(words >> part.fingerprint >> part.model >> part.range.first >> part.range.end) ||
        part.range.first >= part.range.end) {
      fail(ErrorCode::InvalidArgument, "\"{}\" is not a part that a run has handed out", text);
    }
    part.depths.assign(std::istream_iterator<std::size_t>(words), {});
    return part;
  }
};

std::vector<Interval> split(Interval range, std::size_t most) {
  const std::size_t size = range.end - range.first;
  const std::size_t count = std::clamp<std::size_t>(most, 1, size);
  std::vector<Interval> ranges(count);
  for (std::size_t i = 0; i < count; ++i)
    ranges[i] = {range.first + size * i / count, range.first + size * (i + 1) / count};
  return ranges;
}

}  // namespace

void share_rounding(const std::vector<TensorRounding>& roundings, const Calibration& calibration,
                    Interval stages, std::uint64_t model, const Cluster& cluster) {
  share_text(calibration);
  calibration.work->save("roundings", roundings);

  const std::uint64_t fingerprint = calibration.work->fingerprint();
  std::vector<std::string> layer_parts;
  std::vector<std::size_t> depths;
  // Two for each worker, so that a slow or lost one holds up less.
  for (const Interval range : split(stages, 2 * cluster.workers)) {
    layer_parts.push_back(WorkPart{fingerprint, model, range}.text());
    depths.push_back(range.first);
  }
  std::vector<std::string> text_parts;
  for (const Interval range : split({0, calibration.text.chunks.size()}, cluster.workers))
    text_parts.push_back(WorkPart{fingerprint, model, range, depths}.text());
  cluster.run(text_parts);
  cluster.run(layer_parts);
}

void do_part(std::string_view text, const GgufModel& model, Plan plan,
             const CalibrationRecipe& recipe, bool smooths, const std::filesystem::path& output,
             const Context& context) {
  const WorkPart part = WorkPart::parse(text);
  const auto work = std::make_shared<WorkFolder>(output, part.fingerprint, WorkFolder::Use::Shared);
  if (model_checksum(model, context) != part.model) {
    fail(ErrorCode::BadFile,
         "on this machine, {} is another model than the run's; give every machine the same files",
         model.files.front().string());
  }
  const std::vector<TensorRounding> roundings = work->require<TensorRounding>("roundings");
  Workload workload = workload_for(plan, roundings);
  workload.smooths = smooths;
  const Calibration calibration =
      start_calibration(model, recipe, nullptr, workload, work, context);
  plan = smoothed_plan(std::move(plan), calibration.smoothed.get());
  part.depths.empty() ? round_stages(plan, roundings, calibration, part.range)
                      : save_states(calibration, part.range, part.depths);
}

}  // namespace bitlathe
