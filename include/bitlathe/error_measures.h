#pragma once

#include <cstdint>
#include <iosfwd>
#include <span>

namespace bitlathe {

/// How far restored values are from their originals, gathered in one pass and in fixed memory.
/// In every ratio 0/0 is 0 and any other x/0 is infinity. A pair of NaNs or of equal infinities
/// counts as no error; any other NaN or infinity shows in the results.
class ErrorMeasures {
 public:
  /// The spans must be equally long.
  void add(std::span<const float> original, std::span<const float> restored);
  /// Notes that `count` of the values lay beyond the range of their codes.
  void add_clipped(std::uint64_t count) noexcept { clipped_ += count; }
  void merge(const ErrorMeasures& other) noexcept;

  [[nodiscard]] std::uint64_t count() const noexcept { return count_; }
  /// The sum of |original - restored|.
  [[nodiscard]] double l1_loss() const noexcept { return error_l1_; }
  /// l1_loss() over the sum of |original|.
  [[nodiscard]] double relative_l1_loss() const noexcept;
  [[nodiscard]] double rmse() const noexcept;
  /// rmse() over the root mean square of the originals.
  [[nodiscard]] double relative_rmse() const noexcept;
  /// Infinity if nothing was lost.
  [[nodiscard]] double snr_db() const noexcept;
  [[nodiscard]] double max_error() const noexcept { return max_error_; }
  /// 1 if nothing was lost, and otherwise 0 if either side is all zeros.
  [[nodiscard]] double cosine() const noexcept;
  [[nodiscard]] double share_clipped() const noexcept;

  bool operator==(const ErrorMeasures&) const = default;

 private:
  void add_in_double(std::span<const float> original, std::span<const float> restored);

  std::uint64_t count_ = 0;
  std::uint64_t clipped_ = 0;
  double original_l1_ = 0;
  double error_l1_ = 0;
  double original_squares_ = 0;
  double restored_squares_ = 0;
  double error_squares_ = 0;
  double max_error_ = 0;
};

std::ostream& operator<<(std::ostream& out, const ErrorMeasures& measures);

}  // namespace bitlathe
