#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "bitlathe/context.h"
#include "bitlathe/scheme.h"
#include "bitlathe/tensor_data.h"

namespace bitlathe {

/// A way to turn statistics into a clipping range.
struct RangeMethod {
  enum class Kind : std::uint8_t { MinMax, Percentile, StdDev, Entropy, Mse };

  Kind kind = Kind::MinMax;
  double parameter = 0;

  static RangeMethod min_max() { return {}; }
  /// The percentiles 100 - p and p, for p from 50 to 100.
  static RangeMethod percentile(double p = 99.99) { return {Kind::Percentile, p}; }
  /// The mean ± k standard deviations, as far as the data reaches.
  static RangeMethod std_dev(double k = 3) { return {Kind::StdDev, k}; }
  /// The least KL divergence between the histogram and its quantized form.
  static RangeMethod entropy() { return {Kind::Entropy}; }
  /// The least mean squared error.
  static RangeMethod mse() { return {Kind::Mse}; }

  /// "minmax", "percentile", "percentile:P", "stddev", "stddev:K", "entropy" or "mse".
  static RangeMethod parse(std::string_view text);
  [[nodiscard]] std::string name() const;

  bool operator==(const RangeMethod&) const = default;
};

/// Bin i counts the values in [start + i * bin_width, start + (i + 1) * bin_width).
struct Histogram {
  double start = 0;
  double bin_width = 0;
  std::vector<std::uint64_t> counts;

  bool operator==(const Histogram&) const = default;
};

/// What to do with NaN and infinity.
enum class NonFinite : std::uint8_t { Refuse, Skip };

struct CalibrationOptions {
  /// From 1 to 2^20.
  std::size_t num_bins = 2048;
  NonFinite non_finite = NonFinite::Refuse;

  bool operator==(const CalibrationOptions&) const = default;
};

/// code = value / scale + zero_point, with a zero point that is neither rounded nor clamped.
struct AsymmetricScale {
  float scale = 1;
  float zero_point = 0;

  bool operator==(const AsymmetricScale&) const = default;
};

/// The range, moments and histogram of any number of values, in fixed memory. The histogram is
/// exact: it does not depend on how the values were split into batches, ordered or merged.
/// Tensors may be of any type, and are read as F32.
class CalibrationData {
 public:
  /// With no values yet. Until it has some, asking for a statistic is an error.
  explicit CalibrationData(CalibrationOptions options = {});
  /// From a first batch, which must hold a finite value.
  explicit CalibrationData(const TensorData& tensor, std::size_t num_bins = 2048,
                           const Context& context = Context::shared());
  CalibrationData(const TensorData& tensor, CalibrationOptions options,
                  const Context& context = Context::shared());

  /// A batch that is refused changes nothing.
  void update(const TensorData& tensor, const Context& context = Context::shared());
  void update(std::span<const float> values, const Context& context = Context::shared());
  /// Both must have the same number of bins.
  void merge(const CalibrationData& other);

  [[nodiscard]] const CalibrationOptions& options() const noexcept { return options_; }
  /// Finite elements, not batches.
  [[nodiscard]] std::uint64_t num_samples() const noexcept { return moments_.count; }
  [[nodiscard]] std::uint64_t num_skipped() const noexcept { return skipped_; }
  [[nodiscard]] float min() const { return extremes().min; }
  [[nodiscard]] float max() const { return extremes().max; }
  [[nodiscard]] double dynamic_range() const { return double{max()} - min(); }
  [[nodiscard]] double mean() const;
  /// Of the population: divided by the count.
  [[nodiscard]] double std_dev() const;
  /// num_bins equal bins that cover the range.
  [[nodiscard]] Histogram histogram() const;
  /// `p` is in percent. The answer is within dynamic_range() / num_bins of the exact one.
  [[nodiscard]] float percentile(double p) const;

  /// The scales that fit the whole range to the codes of `dtype`.
  [[nodiscard]] float symmetric_scale(DType dtype) const;
  [[nodiscard]] AsymmetricScale asymmetric_scale(DType dtype) const;

  /// The part of [min, max] to keep. Entropy and least squares depend on the scheme's codes.
  [[nodiscard]] Range range(const RangeMethod& method, const Scheme& scheme = {}) const;
  /// The parameters for that range. The scheme must be per tensor.
  [[nodiscard]] QuantizationParams params(const RangeMethod& method, const Scheme& scheme) const;

  /// The bytes of a statistics file that holds these alone, and back, losing nothing. files.h saves
  /// and loads files.
  [[nodiscard]] std::vector<std::byte> serialize() const;
  static CalibrationData deserialize(std::span<const std::byte> bytes);

  bool operator==(const CalibrationData&) const = default;

 private:
  friend struct CalibrationAccess;

  struct Moments {
    std::uint64_t count = 0;
    double mean = 0;
    double squared_deviations = 0;

    void merge(const Moments& other);
    bool operator==(const Moments&) const = default;
  };

  [[nodiscard]] Range extremes() const;
  void widen(Range range);
  void add_tiles(const TensorData& tensor, std::size_t first, std::size_t end);
  /// The range must hold them already.
  void add_finite(std::span<const float> values);
  /// The occupied part of the grid, without the zeros.
  [[nodiscard]] Histogram grid() const;

  CalibrationOptions options_;
  Moments moments_;
  Range extremes_;
  std::uint64_t skipped_ = 0;
  /// Exact zeros are counted apart: they can be most of the values, and they quantize exactly.
  std::uint64_t zeros_ = 0;
  /// Any other x is counted in cell floor(x / 2^exponent), modulo the number of cells.
  int exponent_ = 0;
  std::vector<std::uint64_t> cells_;
};

std::ostream& operator<<(std::ostream& out, const RangeMethod& method);
std::ostream& operator<<(std::ostream& out, const Histogram& histogram);
std::ostream& operator<<(std::ostream& out, const AsymmetricScale& scale);
std::ostream& operator<<(std::ostream& out, const CalibrationData& data);

}  // namespace bitlathe
