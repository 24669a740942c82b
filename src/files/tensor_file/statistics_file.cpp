#include "files/tensor_file/statistics_file.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <unordered_map>

#include "core/fail.h"
#include "files/io/json.h"
#include "files/numpy/npy.h"
#include "files/stored/checks.h"
#include "statistics/state.h"

namespace bitlathe {
namespace {

constexpr const char* kStatisticsVersionKey = "bitlathe.statistics.version";
constexpr std::string_view kStatisticsVersion = "1";
constexpr const char* kStatisticsKey = "bitlathe.statistics";

// Floats go in as doubles, whose shortest digits read back exactly.
std::string describe(const CalibrationState& state) {
  return fmt::format(
      R"({{"bins":{},"skips_non_finite":{},"count":{},"skipped":{},"zeros":{},"min":{},"max":{},)"
      R"("mean":{},"squared_deviations":{},"cell_exponent":{}}})",
      state.options.num_bins, state.options.non_finite == NonFinite::Skip, state.count,
      state.skipped, state.zeros, double{state.extremes.min}, double{state.extremes.max},
      state.mean, state.squared_deviations, state.exponent);
}

CalibrationData restore(const Json& entry, const StoredTensor& cells) {
  CalibrationState state = {
      {entry["bins"].count(),
       entry["skips_non_finite"].flag() ? NonFinite::Skip : NonFinite::Refuse},
      entry["count"].count(),
      entry["skipped"].count(),
      entry["zeros"].count(),
      {static_cast<float>(entry["min"].number()), static_cast<float>(entry["max"].number())},
      entry["mean"].number(),
      entry["squared_deviations"].number(),
      static_cast<int>(std::clamp(entry["cell_exponent"].number(), -999.0, 999.0)),
      std::vector<std::uint64_t>(cells.meta.dtype() == DType::U64 ? cells.meta.numel() : 0)};
  cells.read(0, std::as_writable_bytes(std::span(state.cells)));
  std::optional<CalibrationData> data = CalibrationAccess::restore(state);
  if (!data) entry.refuse(ErrorCode::BadFile, "it does not agree with its histogram");
  return std::move(*data);
}

}  // namespace

bool holds_statistics(const TensorFile& file) {
  return file.metadata.contains(kStatisticsVersionKey);
}

NamedStatistics read_statistics(const TensorFile& file) {
  const std::string path = file.files[0].string();
  if (!holds_statistics(file) || !file.metadata.contains(kStatisticsKey)) {
    fail(ErrorCode::BadFile, "{} holds no calibration statistics; `bitlathe calibrate` makes them",
         path);
  }
  if (file.metadata.at(kStatisticsVersionKey) != kStatisticsVersion) {
    fail(ErrorCode::Unsupported,
         "{} holds statistics of version {}, and this bitlathe reads version {}; use a later one",
         path, file.metadata.at(kStatisticsVersionKey), kStatisticsVersion);
  }
  const Json entries =
      Json::parse(file.metadata.at(kStatisticsKey), fmt::format("{} in {}", kStatisticsKey, path));
  std::size_t bins = 0;
  for (const auto& [name, entry] : entries.members()) {
    bins += entry["bins"].count();
    check_limit(path, bins, kMostBinsInAFile, "or more bins");
  }
  std::unordered_map<std::string_view, const StoredTensor*> arrays;
  for (const StoredTensor& array : file.tensors) arrays.emplace(array.name, &array);
  NamedStatistics statistics;
  for (const auto& [name, entry] : entries.members()) {
    const auto array = arrays.extract(name);
    if (!array) entry.refuse(ErrorCode::BadFile, "its histogram is missing");
    statistics.emplace(name, restore(entry, *array.mapped()));
  }
  return statistics;
}

std::vector<std::byte> statistics_bytes(const NamedStatistics& statistics) {
  std::vector<CalibrationState> states;
  std::vector<StoredTensor> arrays;
  std::vector<std::string> entries;
  std::size_t bins = 0;
  for (const auto& [name, data] : statistics) {
    const CalibrationState& state = states.emplace_back(CalibrationAccess::state_of(data));
    check_limit("the output", bins += state.options.num_bins, kMostBinsInAFile, "or more bins");
    arrays.push_back({name, TensorMeta::from_shape({state.cells.size()}, DType::U64), {}});
    entries.push_back(json_quoted(name) + ":" + describe(state));
  }
  const FileLayout layout =
      lay_out_safetensors({{kStatisticsVersionKey, std::string(kStatisticsVersion)},
                           {kStatisticsKey, fmt::format("{{{}}}", fmt::join(entries, ","))}},
                          arrays);
  std::vector<std::byte> bytes = layout.header;
  bytes.resize(layout.file_size);
  for (std::size_t i = 0; i < states.size(); ++i) {
    std::ranges::copy(std::as_bytes(std::span(states[i].cells)), bytes.data() + layout.offsets[i]);
  }
  return bytes;
}

NamedStatistics load_statistics(const std::filesystem::path& path) {
  return read_statistics(read_tensor_file(path));
}

void save_statistics(const std::filesystem::path& path, const NamedStatistics& statistics) {
  OutputFile output(path);
  output.write(0, statistics_bytes(statistics));
  output.commit();
}

std::vector<std::byte> CalibrationData::serialize() const {
  return statistics_bytes({{std::string(kUnnamedArray), *this}});
}

CalibrationData CalibrationData::deserialize(std::span<const std::byte> bytes) {
  NamedStatistics statistics = read_statistics(read_tensor_file(bytes));
  if (statistics.size() != 1) {
    fail(ErrorCode::BadFile, "the data holds {} sets of statistics, not one; use load_statistics",
         statistics.size());
  }
  return std::move(statistics.begin()->second);
}

}  // namespace bitlathe
