#include "bitlathe/layer_calibration.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "bitlathe/quantize.h"
#include "codecs/codec.h"
#include "codecs/floats.h"
#include "codecs/ranges.h"
#include "codecs/scales.h"
#include "core/fail.h"
#include "core/sizes.h"
#include "rounding/blas.h"
#include "rounding/input_statistics.h"
#include "rounding/quantize_with_hessian.h"
#include "rounding/rounding_noise.h"

namespace bitlathe {
namespace {

/// Vectors that are kept whole, to see how wide their ranges would be.
constexpr std::size_t kKeptVectors = 256;
constexpr std::size_t kKeptOfEachUpdate = 32;

MatrixShape matrix_shape_of(const TensorData& weight, std::size_t groups) {
  const Shape& shape = weight.shape();
  if (shape.size() < 2 || weight.num_elements() == 0 || groups == 0 || shape[0] % groups != 0) {
    fail(ErrorCode::ShapeMismatch, "a weight of shape {} cannot make a layer of {} groups", shape,
         groups);
  }
  const std::size_t columns = weight.num_elements() / shape[0];
  return {shape[0], columns, columns / shape[1], groups};
}

/// The `order`-th roots of sums, over their mean. None counts as tiny, as a channel that
/// calibration saw little of may be larger on other inputs.
std::vector<double> relative_sizes(std::vector<double> sums, double order) {
  constexpr double kFloor = 0.1;
  for (double& sum : sums) sum = std::pow(sum, 1 / order);
  const double mean = std::reduce(sums.begin(), sums.end()) / static_cast<double>(sums.size());
  for (double& sum : sums) sum = sum / (mean + DBL_MIN) + kFloor;
  return sums;
}

}  // namespace

struct LayerCalibration::Seen {
  /// The root mean square of the step between levels, when each row has a range of its own.
  [[nodiscard]] double input_step(std::span<const float> factors, double steps) const {
    double sum = 0;
    std::vector<float> row(shape.columns);
    for (std::size_t first = 0; first < kept.size(); first += shape.columns) {
      const std::size_t start = first % (shape.groups * shape.columns);
      for (std::size_t i = 0; i < row.size(); ++i)
        row[i] = kept[first + i] / factors[(start + i) / shape.taps];
      const Range range = range_of(row);
      sum += std::pow((double{range.max} - range.min) / steps, 2);
    }
    return std::sqrt(sum * static_cast<double>(shape.columns) / static_cast<double>(kept.size()));
  }

  [[nodiscard]] std::vector<float> best_factors(std::span<const float> weights,
                                                const LayerOptions& options) const {
    std::vector<float> best(shape.input_channels(), 1);
    const Codec& codec = codec_of(options.scheme.dtype);
    if (codec.kind == CodecKind::Float || kept.empty()) return best;
    const bool rounds_inputs = codec.scaled != nullptr && codec.scaled->is_integer() &&
                               options.activations != Activations::Exact;
    const double steps = !rounds_inputs                             ? INFINITY
                         : options.activations == Activations::Int7 ? 127
                                                                    : 255;

    std::vector<double> weight_squares(best.size());
    for (std::size_t row = 0, i = 0; row < shape.rows; ++row) {
      double* const sums = &weight_squares[shape.first_channel(row)];
      for (std::size_t c = 0; c < shape.columns / shape.taps; ++c) {
        for (std::size_t tap = 0; tap < shape.taps; ++tap, ++i)
          sums[c] += double{weights[i]} * weights[i];
      }
    }
    // A range goes by the largest values, which a fourth power tracks better than a square does.
    const std::vector<double> input_sizes = relative_sizes(fourth_powers, 4);
    const std::vector<double> weight_sizes = relative_sizes(weight_squares, 2);
    std::vector<double> energies = squares;
    for (double& energy : energies) energy /= static_cast<double>(count * shape.taps);
    double least = INFINITY;
    for (const double power : kSmoothingPowers) {
      std::vector<float> factors(best.size());
      for (std::size_t c = 0; c < factors.size(); ++c)
        factors[c] = static_cast<float>(std::pow(input_sizes[c], power) /
                                        std::pow(weight_sizes[c], std::min(power, 0.5)));
      const double noise = expected_noise(shape, weights, std::ldexp(0.5, code_bits(codec)) - 0.5,
                                          {factors, energies, input_step(factors, steps)});
      if (noise < least) best = factors;
      least = std::min(least, noise);
    }
    return best;
  }

  TensorData weight;
  MatrixShape shape;
  InputStatistics statistics = {shape, blas::is_available()};
  /// Sums for each channel.
  std::vector<double> squares = std::vector<double>(shape.input_channels());
  std::vector<double> fourth_powers = squares;
  std::size_t count = 0;
  std::vector<float> kept = {};
};

LayerCalibration::LayerCalibration(const TensorData& weight, std::size_t groups)
    : seen_(new Seen{weight.view(weight.meta()), matrix_shape_of(weight, groups)}) {}

LayerCalibration::~LayerCalibration() = default;

void LayerCalibration::update(std::span<const float> vectors, const Context& context) {
  Seen& seen = *seen_;
  const std::size_t width = seen.shape.groups * seen.shape.columns;
  if (vectors.size() % width != 0)
    fail(ErrorCode::ShapeMismatch, "{} values are not whole vectors of {}", vectors.size(), width);
  seen.statistics.add(vectors, context);
  const std::size_t count = vectors.size() / width;
  for (std::size_t i = 0; i < count; ++i) {
    const std::span<const float> vector = vectors.subspan(i * width, width);
    if (find_unencodable(vector, FLT_MAX)) continue;
    for (std::size_t c = 0, at = 0; c < seen.squares.size(); ++c) {
      for (std::size_t tap = 0; tap < seen.shape.taps; ++tap, ++at) {
        const double square = double{vector[at]} * vector[at];
        seen.squares[c] += square;
        seen.fourth_powers[c] += square * square;
      }
    }
    ++seen.count;
    if (i % divide_up(count, kKeptOfEachUpdate) == 0 && seen.kept.size() < kKeptVectors * width)
      seen.kept.insert(seen.kept.end(), vector.begin(), vector.end());
  }
}

FittedLayer LayerCalibration::fit(const LayerOptions& options, const Context& context) const {
  const MatrixShape& shape = seen_->shape;
  const TensorMeta as_matrix = TensorMeta::from_shape({shape.rows, shape.columns}, DType::F32);
  TensorData smoothed = dequantize(seen_->weight, context);
  const std::span<float> weights = smoothed.as_mut_slice<float>();
  FittedLayer fitted = {{}, seen_->best_factors(weights, options), {}};
  std::vector<float> by_column;
  for (const float factor : fitted.input_scales)
    by_column.insert(by_column.end(), shape.taps, factor);
  for (std::size_t row = 0; row < shape.rows; ++row) {
    const float* factors = &by_column[shape.group_of(row) * shape.columns];
    for (std::size_t i = 0; i < shape.columns; ++i) weights[row * shape.columns + i] *= factors[i];
  }
  for (std::vector<float>* factors : {&fitted.input_scales, &by_column}) {
    for (float& factor : *factors) factor = 1 / factor;
  }
  InputStatistics statistics = seen_->statistics;
  statistics.scale(by_column);

  Scheme scheme = options.scheme;
  if (smoothed.shape().size() == 2) {
    fitted.weight = quantize_by_groups(smoothed, scheme, statistics.hessians(), context);
  } else {
    fitted.weight = quantize(smoothed, scheme, context);
    const std::optional<QuantizationParams> params = fitted.weight.meta().quantization();
    // One scale may come of an axis of length 1, which the matrix does not have.
    if (params && params->scales.size() == 1 &&
        codec_of(scheme.dtype).scaled->scale_kind == ScaleKind::Float)
      scheme.granularity = Granularity::per_tensor();
    // Other schemes have their groups along a convolution's last axis, which is not the matrix's.
    if (params && (scheme.granularity == Granularity::per_tensor() ||
                   scheme.granularity == Granularity::per_channel(0))) {
      const TensorData codes =
          quantize_by_groups(smoothed.view(as_matrix), scheme, statistics.hessians(), context)
              .codes();
      fitted.weight =
          TensorData::quantized(codes.view(TensorMeta::from_shape(smoothed.shape(), codes.dtype())),
                                scheme.dtype, *params);
    }
  }
  const TensorData restored = dequantize(fitted.weight, context);
  for (std::size_t row = 0; row < shape.rows; ++row) {
    const std::size_t first = row * shape.columns;
    fitted.bias_correction.push_back(
        statistics.mean_loss(shape.group_of(row), weights.subspan(first, shape.columns),
                             restored.as_slice<float>().subspan(first, shape.columns)));
  }
  return fitted;
}

}  // namespace bitlathe
