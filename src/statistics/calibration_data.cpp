// Values are counted on a grid of cells 2^exponent wide that has an edge at zero. When the range
// outgrows it, the width doubles, which joins whole cells: no count is ever split or estimated.
// Only the cells that the range covers take memory.
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <optional>
#include <ostream>

#include "bitlathe/calibration.h"
#include "bitlathe/quantize.h"
#include "codecs/ranges.h"
#include "codecs/scales.h"
#include "core/fail.h"
#include "statistics/counting.h"
#include "statistics/range_search.h"
#include "statistics/state.h"
#include "tensor/tiles.h"

namespace bitlathe {
namespace {

constexpr std::size_t kMostBins = std::size_t{1} << 20;
/// The data fills over half of the grid, so a cell is at most half a bin of the range.
constexpr std::size_t kCellsPerBin = 4;
constexpr std::size_t kFewestCells = 64;
/// The reciprocal of a cell's width must be a float.
constexpr int kLowestExponent = -126;

std::int64_t cell_of(float value, int exponent) {
  return static_cast<std::int64_t>(std::floor(std::ldexp(double{value}, -exponent)));
}

std::size_t cells_in(Range range, int exponent) {
  return static_cast<std::size_t>(cell_of(range.max, exponent) - cell_of(range.min, exponent) + 1);
}

std::size_t most_cells(const CalibrationOptions& options) {
  return std::max(std::bit_ceil(kCellsPerBin * options.num_bins), kFewestCells);
}

/// The finest grid that holds the range. It never gets finer as the range grows.
int exponent_for(Range range, std::size_t cells) {
  const auto binade = [](double x) { return x == 0 ? kLowestExponent : std::ilogb(x); };
  // Cells are numbered within 31 bits, and none can be narrower than the range's share.
  int exponent = std::max({binade(largest_magnitude(range)) - 29,
                           binade((double{range.max} - range.min) / static_cast<double>(cells)),
                           kLowestExponent});
  while (cells_in(range, exponent) > cells) ++exponent;
  return exponent;
}

/// Adds the cells that hold `range` to a grid that is as fine or coarser.
void pour(std::span<const std::uint64_t> from, int from_exponent, Range range,
          std::span<std::uint64_t> to, int to_exponent) {
  const int shift = std::min(to_exponent - from_exponent, 63);
  const std::int64_t last = cell_of(range.max, from_exponent);
  for (std::int64_t cell = cell_of(range.min, from_exponent); cell <= last; ++cell) {
    to[cell >> shift & (to.size() - 1)] += from[cell & (from.size() - 1)];
  }
}

/// Joins cells into `bins` bins that are as narrow as can cover them.
Histogram coarsened(const Histogram& grid, std::size_t bins) {
  const std::size_t joined = divide_up(grid.counts.size(), bins);
  Histogram result = {grid.start, grid.bin_width * static_cast<double>(joined),
                      std::vector<std::uint64_t>(bins)};
  for (std::size_t i = 0; i < grid.counts.size(); ++i) result.counts[i / joined] += grid.counts[i];
  return result;
}

/// The number of steps between the extreme codes, which is 1 for floats.
double steps_of(DType dtype, Mapping mapping) {
  const Codec& codec = codec_of(dtype);
  const double sides = mapping == Mapping::Symmetric ? 1 : 2;
  if (codec.kind == CodecKind::Float) return 1;
  if (codec.scaled != nullptr && !codec.scaled->is_integer()) return sides * codec.scaled->largest;
  return std::ldexp(sides, code_bits(codec) - 1) - 1;
}

float usable_scale(double scale) {
  const auto narrow = static_cast<float>(std::min<double>(scale, FLT_MAX));
  return narrow == 0 ? 1 : narrow;
}

}  // namespace

void CalibrationData::Moments::merge(const Moments& other) {
  if (other.count == 0) return;
  const double gap = other.mean - mean;
  const double share = static_cast<double>(other.count) / static_cast<double>(count + other.count);
  squared_deviations += other.squared_deviations + gap * gap * static_cast<double>(count) * share;
  mean += gap * share;
  count += other.count;
}

CalibrationData::CalibrationData(CalibrationOptions options)
    : options_(options), exponent_(kLowestExponent), cells_(kFewestCells) {
  if (options.num_bins == 0 || options.num_bins > kMostBins) {
    fail(ErrorCode::InvalidArgument, "a histogram cannot have {} bins; use 1 to {}",
         options.num_bins, kMostBins);
  }
}

CalibrationData::CalibrationData(const TensorData& tensor, std::size_t num_bins,
                                 const Context& context)
    : CalibrationData(tensor, CalibrationOptions{num_bins}, context) {}

CalibrationData::CalibrationData(const TensorData& tensor, CalibrationOptions options,
                                 const Context& context)
    : CalibrationData(options) {
  update(tensor, context);
  static_cast<void>(extremes());
}

void CalibrationData::widen(Range range) {
  if (num_samples() != 0) {
    range = {std::min(range.min, extremes_.min), std::max(range.max, extremes_.max)};
    if (range == extremes_) return;
  }
  const int exponent = exponent_for(range, most_cells(options_));
  const std::size_t count = std::max(std::bit_ceil(cells_in(range, exponent)), kFewestCells);
  if (exponent != exponent_ || count != cells_.size()) {
    std::vector<std::uint64_t> wider(count);
    if (num_samples() != 0) pour(cells_, exponent_, extremes_, wider, exponent);
    cells_ = std::move(wider);
  }
  exponent_ = exponent;
  extremes_ = range;
}

void CalibrationData::add_finite(std::span<const float> values) {
  if (values.empty()) return;
  zeros_ += count_in_cells(values, std::ldexp(1.0F, -exponent_), cells_);
  // Around one of the values, the squares lose no more digits than the count has.
  const auto [sum, squares] = sum_deviations(values, values[0]);
  const double shift = sum / static_cast<double>(values.size());
  moments_.merge({values.size(), values[0] + shift, std::max(squares - sum * shift, 0.0)});
}

void CalibrationData::add_tiles(const TensorData& tensor, std::size_t first, std::size_t end) {
  const Tiles tiles(tensor.meta());
  TileReader reader(tensor);
  // The range comes first, so that the grid changes once, and not at all if the batch is refused.
  Extremes extremes;
  extremes.reset(1);
  for (std::size_t i = first; i < end; ++i) extremes.widen(reader.values(tiles[i]), kTileValues, 0);
  if (is_finite(extremes[0])) {
    widen(extremes[0]);
    for (std::size_t i = first; i < end; ++i) add_finite(reader.values(tiles[i]));
    return;
  }
  if (options_.non_finite == NonFinite::Refuse) check_values(tensor, FLT_MAX, "calibrate");
  std::vector<float> finite;
  for (std::size_t i = first; i < end; ++i) {
    finite.clear();
    std::ranges::copy_if(reader.values(tiles[i]), std::back_inserter(finite),
                         [](float value) { return std::isfinite(value); });
    skipped_ += tiles[i].count - finite.size();
    if (!finite.empty()) widen(range_of(finite));
    add_finite(finite);
  }
}

void CalibrationData::update(std::span<const float> values, const Context& context) {
  update(TensorData::borrow(values, {values.size()}), context);
}

void CalibrationData::update(const TensorData& tensor, const Context& context) {
  const Tiles tiles(tensor.meta());
  // A piece has a grid of its own, so it must be long enough to pay for that.
  const std::size_t per_piece = std::max(2 * kPieceValues, 32 * most_cells(options_)) / kTileValues;
  if (tiles.size() <= per_piece) {
    throw_if_cancelled(context);
    if (tiles.size() != 0) add_tiles(tensor, 0, tiles.size());
    return;
  }
  CalibrationData batch(options_);
  std::vector<std::optional<CalibrationData>> slots(pipeline_slots(context));
  const auto count = [&](std::size_t piece, std::size_t slot) {
    slots[slot].emplace(options_).add_tiles(tensor, piece * per_piece,
                                            std::min(tiles.size(), (piece + 1) * per_piece));
  };
  ordered_pipeline(context, divide_up(tiles.size(), per_piece), count,
                   [&](std::size_t, std::size_t slot) { batch.merge(*slots[slot]); });
  merge(batch);
}

void CalibrationData::merge(const CalibrationData& other) {
  if (other.options_.num_bins != options_.num_bins) {
    fail(ErrorCode::InvalidArgument,
         "cannot merge statistics of {} bins with those of {}; gather both with one number of bins",
         other.options_.num_bins, options_.num_bins);
  }
  skipped_ += other.skipped_;
  if (other.num_samples() == 0) return;
  widen(other.extremes_);
  pour(other.cells_, other.exponent_, other.extremes_, cells_, exponent_);
  zeros_ += other.zeros_;
  moments_.merge(other.moments_);
}

Range CalibrationData::extremes() const {
  if (num_samples() == 0 && skipped_ != 0) {
    fail(ErrorCode::NonFinite, "all {} values were NaN or infinite, so there are no statistics",
         skipped_);
  }
  if (num_samples() == 0) fail(ErrorCode::InvalidArgument, "statistics need at least one value");
  return extremes_;
}

double CalibrationData::mean() const { return std::clamp<double>(moments_.mean, min(), max()); }

double CalibrationData::std_dev() const {
  if (dynamic_range() == 0) return 0;
  return std::sqrt(moments_.squared_deviations / static_cast<double>(num_samples()));
}

Histogram CalibrationData::grid() const {
  const std::int64_t first = cell_of(min(), exponent_);
  const std::int64_t last = cell_of(max(), exponent_);
  const double width = std::ldexp(1.0, exponent_);
  Histogram grid = {static_cast<double>(first) * width, width, {}};
  for (std::int64_t cell = first; cell <= last; ++cell) {
    grid.counts.push_back(cells_[cell & (cells_.size() - 1)]);
  }
  return grid;
}

Histogram CalibrationData::histogram() const {
  Histogram cells = grid();
  if (zeros_ != 0) cells.counts[-cell_of(min(), exponent_)] += zeros_;
  return coarsened(cells, options_.num_bins);
}

float CalibrationData::percentile(double p) const {
  if (std::isnan(p)) fail(ErrorCode::InvalidArgument, "a percentile needs a number from 0 to 100");
  if (p <= 0) return min();
  if (p >= 100) return max();
  const Histogram cells = grid();
  double wanted = p * static_cast<double>(num_samples()) / 100;
  for (std::size_t i = 0; i < cells.counts.size(); ++i) {
    const double edge = cells.start + static_cast<double>(i) * cells.bin_width;
    if (edge == 0) {
      wanted -= static_cast<double>(zeros_);
      if (wanted <= 0) return 0;
    }
    const auto count = static_cast<double>(cells.counts[i]);
    if (count != 0 && wanted <= count) {
      return static_cast<float>(std::lerp(std::max<double>(edge, min()),
                                          std::min<double>(edge + cells.bin_width, max()),
                                          wanted / count));
    }
    wanted -= count;
  }
  return max();
}

float CalibrationData::symmetric_scale(DType dtype) const {
  return usable_scale(largest_magnitude(extremes()) / steps_of(dtype, Mapping::Symmetric));
}

AsymmetricScale CalibrationData::asymmetric_scale(DType dtype) const {
  const float scale = usable_scale(dynamic_range() / steps_of(dtype, Mapping::Affine));
  return {scale, 0 - min() / scale};
}

Range CalibrationData::range(const RangeMethod& method, const Scheme& scheme) const {
  using enum RangeMethod::Kind;
  check_method(method);
  const Range whole = extremes();
  if (method.kind == MinMax || whole.min == whole.max) return whole;
  if (method.kind == Percentile) {
    return {percentile(100 - method.parameter), percentile(method.parameter)};
  }
  if (method.kind == StdDev) {
    const double reach = method.parameter * std_dev();
    return {static_cast<float>(std::max<double>(mean() - reach, whole.min)),
            static_cast<float>(std::min<double>(mean() + reach, whole.max))};
  }
  const SearchInput input = {whole, mean(), zeros_, scheme};
  if (method.kind == Mse) return least_squares_range(grid(), input);
  return least_divergence_range(coarsened(grid(), options_.num_bins), input);
}

QuantizationParams CalibrationData::params(const RangeMethod& method, const Scheme& scheme) const {
  if (scheme.granularity != Granularity::per_tensor()) {
    fail(ErrorCode::InvalidArgument,
         "statistics give one range, and {} has granularity {}; use a scheme per tensor, or pass "
         "a range for each scale to choose_params",
         dtype_name(scheme.dtype), scheme.granularity.name());
  }
  const Range kept = range(method, scheme);
  return choose_params({&kept, 1}, scheme);
}

CalibrationState CalibrationAccess::state_of(const CalibrationData& data) {
  return {data.options_,
          data.moments_.count,
          data.skipped_,
          data.zeros_,
          data.extremes_,
          data.moments_.mean,
          data.moments_.squared_deviations,
          data.exponent_,
          data.num_samples() == 0 ? std::vector<std::uint64_t>() : data.grid().counts};
}

std::optional<CalibrationData> CalibrationAccess::restore(const CalibrationState& state) {
  const Range range = state.extremes;
  if (state.options.num_bins == 0 || state.options.num_bins > kMostBins || !is_finite(range) ||
      range.min > range.max || (state.zeros != 0 && (range.min > 0 || range.max < 0)) ||
      !std::isfinite(state.mean + state.squared_deviations) || state.squared_deviations < 0) {
    return std::nullopt;
  }
  // Before any memory is set aside: the state must really hold the cells that its range covers.
  const int exponent = exponent_for(range, most_cells(state.options));
  if (state.exponent != exponent ||
      state.cells.size() != (state.count == 0 ? 0 : cells_in(range, exponent))) {
    return std::nullopt;
  }
  CalibrationData data(state.options);
  if (state.count != 0) data.widen(range);
  const std::int64_t first = cell_of(range.min, exponent);
  std::optional<std::size_t> total = state.zeros;
  for (std::int64_t i = 0; i < std::ssize(state.cells) && total; ++i) {
    data.cells_[(first + i) & (data.cells_.size() - 1)] = state.cells[i];
    total = checked_add(*total, state.cells[i]);
  }
  if (total != state.count) return std::nullopt;
  data.moments_ = {state.count, state.mean, state.squared_deviations};
  data.skipped_ = state.skipped;
  data.zeros_ = state.zeros;
  return data;
}

std::ostream& operator<<(std::ostream& out, const Histogram& histogram) {
  return out << fmt::format("Histogram {{ start: {}, bin_width: {}, counts: {} }}", histogram.start,
                            histogram.bin_width, histogram.counts);
}

std::ostream& operator<<(std::ostream& out, const AsymmetricScale& scale) {
  return out << fmt::format("AsymmetricScale {{ scale: {}, zero_point: {} }}", scale.scale,
                            scale.zero_point);
}

std::ostream& operator<<(std::ostream& out, const CalibrationData& data) {
  out << fmt::format("CalibrationData {{ num_samples: {}, num_skipped: {}, num_bins: {}",
                     data.num_samples(), data.num_skipped(), data.options().num_bins);
  if (data.num_samples() != 0) {
    out << fmt::format(", min: {}, max: {}, mean: {}, std_dev: {}", data.min(), data.max(),
                       data.mean(), data.std_dev());
  }
  return out << " }";
}

}  // namespace bitlathe
