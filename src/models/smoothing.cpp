#include "models/smoothing.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "codecs/codec.h"
#include "core/fail.h"
#include "core/parallel.h"
#include "files/stored/decoded.h"
#include "models/folds.h"
#include "models/roles.h"
#include "models/views.h"

namespace bitlathe {
namespace {

// Larger factors would push the small values of f16 makers out of its range.
constexpr double kLargestExponent = 5;
// Rows are read about this many values at a time.
constexpr std::size_t kValuesAtOnce = std::size_t{1} << 17;
// The size of a matrix's columns is judged by this many reads, spread over its rows.
constexpr std::size_t kSampledReads = 32;

/// Calls `visit(first_row, values)` on runs of whole rows: all of them, or about `most_reads`.
void visit_rows(const StoredTensor& tensor, std::size_t columns, std::size_t most_reads,
                const std::function<void(std::size_t, std::span<const float>)>& visit) {
  const StoredTensor floats = as_f32(tensor);
  const std::size_t rows = tensor.meta.numel() / columns;
  const std::size_t each = std::max({kValuesAtOnce / columns, tensor.rows_per_read});
  const std::size_t step = each * std::max<std::size_t>(rows / each / most_reads, 1);
  std::vector<float> values;
  for (std::size_t first = 0; first < rows; first += step) {
    values.resize(std::min(each, rows - first) * columns);
    floats.read(first * columns * sizeof(float), std::as_writable_bytes(std::span(values)));
    visit(first, values);
  }
}

/// Each reader counts alike, whatever the size of its weights.
std::vector<double> weight_squares(const GgufModel& model, const Fold& fold) {
  const GgufRoles roles(model);
  std::vector<double> squares(fold.channels);
  for (const std::size_t reader : fold.readers) {
    const StoredTensor& tensor = model.tensors[reader];
    // It stays in float.
    if (roles.role(tensor.name) == Role::Sensitive) continue;
    std::vector<double> sums(tensor.meta.row_length());
    visit_rows(tensor, sums.size(), kSampledReads, [&](std::size_t, std::span<const float> values) {
      for (; !values.empty(); values = values.subspan(sums.size())) {
        for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += double{values[i]} * values[i];
      }
    });
    const double total = std::accumulate(sums.begin(), sums.end(), 1e-300);
    for (std::size_t i = 0; i < sums.size(); ++i) squares[fold.channel_of(i)] += sums[i] / total;
  }
  return squares;
}

std::vector<double> channel_squares(const GgufModel& model, const Fold& fold,
                                    const InputSquares& squares_of) {
  // A matrix that sees every token tells more than experts do.
  std::span<const float> best;
  for (const std::size_t reader : fold.readers) {
    const std::span<const float> found = squares_of(model.tensors[reader]);
    if (!found.empty() && (best.empty() || found.size() < best.size())) best = found;
  }
  const std::size_t columns = model.tensors[fold.readers.front()].meta.row_length();
  std::vector<double> squares(fold.channels);
  for (std::size_t i = 0; i < best.size(); ++i) squares[fold.channel_of(i % columns)] += best[i];
  return squares;
}

/// Both are sums of squares. A channel's factor is the square root of its inputs' size over its
/// weights' size, which shares the unevenness equally between them, relative to the median
/// channel's. It is rounded down, as a column that grows coarsens the steps of its neighbours. No
/// channel is made larger: in trials that gained nothing.
void choose_exponents(std::span<const double> inputs, std::span<const double> weights,
                      std::span<std::int8_t> exponents) {
  std::vector<double> wanted(inputs.size());
  for (std::size_t i = 0; i < wanted.size(); ++i)
    wanted[i] = (std::log2(inputs[i]) - std::log2(weights[i])) / 4;
  // A channel that is never used, or has no statistics, stays as it is.
  std::vector<double> known = wanted;
  std::erase_if(known, [](double value) { return !std::isfinite(value); });
  if (known.empty()) return;
  std::ranges::sort(known);
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (!std::isfinite(wanted[i])) continue;
    exponents[i] = static_cast<std::int8_t>(
        std::clamp(wanted[i] - known[known.size() / 2], 0.0, kLargestExponent));
  }
}

/// The sum of squares of all that makes each channel.
std::vector<double> maker_squares(std::span<const StoredTensor* const> makers,
                                  std::size_t channels) {
  std::vector<double> squares(channels);
  for (const StoredTensor* maker : makers) {
    const std::size_t columns = maker->meta.numel() / channels;
    visit_rows(*maker, columns, SIZE_MAX, [&](std::size_t row, std::span<const float> values) {
      for (; !values.empty(); values = values.subspan(columns), ++row)
        squares[row] +=
            std::transform_reduce(values.data(), values.data() + columns, values.data(), 0.0);
    });
  }
  return squares;
}

}  // namespace

bool can_smooth(const GgufModel& model) { return !Folds(model).all.empty(); }

void require_smoothable(const GgufModel& model) {
  if (!can_smooth(model)) {
    fail(ErrorCode::Unsupported,
         "--smooth knows no exact way to rescale the channels of this {} model; it takes the "
         "text generators that bitlathe converts, in f16, bf16 or f32, so leave it out",
         model.metadata.text("general.architecture").value_or("unnamed"));
  }
}

void mark_smoothed(GgufModel& model) {
  require_smoothable(model);
  model.metadata.set_flag(kSmoothedKey, true);
}

bool is_marked_smoothed(const GgufMetadata& metadata) {
  return metadata.find(kSmoothedKey) != nullptr;
}

SmoothingExponents choose_smoothing(const GgufModel& model, const InputSquares& squares,
                                    const Context& context) {
  const Folds folds(model);
  SmoothingExponents exponents(folds.channels);
  const auto choose = [&](std::size_t i, std::size_t) {
    const Fold& fold = folds.all[i];
    choose_exponents(channel_squares(model, fold, squares), weight_squares(model, fold),
                     std::span(exponents).subspan(fold.first_channel, fold.channels));
  };
  for_each_on_workers(context, "smoothing", folds.all.size(),
                      static_cast<std::size_t>(context.threads()), choose);
  return exponents;
}

SmoothingExponents find_smoothing(const GgufModel& model, const GgufModel& written,
                                  const Context& context) {
  std::map<std::string_view, const StoredTensor*> by_name;
  for (const StoredTensor& tensor : written.tensors) by_name[tensor.name] = &tensor;
  const Folds folds(model);
  SmoothingExponents exponents(folds.channels);
  // Norms come first, as the rows of a matrix can be compared only once its columns are alike.
  for (const std::size_t rank : {1, 2}) {
    const SmoothedTensors so_far(model, exponents);
    parallel_for(context, folds.all.size(), 1, [&](std::size_t index, std::size_t) {
      const Fold& fold = folds.all[index];
      if (model.tensors[fold.makers.front()].meta.shape().size() != rank) return;
      std::vector<const StoredTensor*> originals;
      std::vector<const StoredTensor*> results;
      for (const std::size_t maker : fold.makers) {
        const StoredTensor& original = so_far.tensors[maker];
        const auto result = by_name.find(original.name);
        if (result == by_name.end() || result->second->meta.shape() != original.meta.shape())
          return;
        originals.push_back(&original);
        results.push_back(result->second);
      }
      const std::vector<double> before = maker_squares(originals, fold.channels);
      const std::vector<double> after = maker_squares(results, fold.channels);
      for (std::size_t i = 0; i < fold.channels; ++i) {
        const double exponent = std::log2(before[i] / after[i]) / 2;
        if (std::abs(exponent) < INT8_MAX)
          exponents[fold.first_channel + i] = static_cast<std::int8_t>(std::lround(exponent));
      }
    });
  }
  return exponents;
}

SmoothedTensors::SmoothedTensors(const GgufModel& model, SmoothingExponents chosen)
    : exponents(std::move(chosen)), tensors(model.tensors), column_factors(tensors.size()) {
  for (const Fold& fold : Folds(model).all) {
    const auto own = std::span(exponents).subspan(fold.first_channel, fold.channels);
    const std::size_t unchanged = static_cast<std::size_t>(std::ranges::count(own, 0));
    if (unchanged == own.size()) continue;
    scaled_channels += own.size() - unchanged;

    std::vector<float> divided(own.size());
    for (std::size_t i = 0; i < own.size(); ++i) divided[i] = std::ldexp(1.0F, -own[i]);
    for (const std::size_t maker : fold.makers)
      tensors[maker] = times_along(std::move(tensors[maker]), 0, divided);
    for (const std::size_t reader : fold.readers) {
      std::vector<float>& factors = column_factors[reader];
      for (std::size_t i = 0; i < tensors[reader].meta.row_length(); ++i)
        factors.push_back(1 / divided[fold.channel_of(i)]);
      const std::size_t last_axis = tensors[reader].meta.shape().size() - 1;
      tensors[reader] = times_along(std::move(tensors[reader]), last_axis, factors);
    }
  }
  for (std::size_t i = 0; i < tensors.size(); ++i)
    tensors[i] = rounded_to(std::move(tensors[i]), model.tensors[i].meta.dtype());
}

}  // namespace bitlathe
