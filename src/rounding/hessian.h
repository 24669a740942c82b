#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace bitlathe {

/// The sum of x x' over the inputs x of a matrix product. Rounding a row of weights with the error
/// e adds e' (that sum) e to the squared error of the products.
class Hessian {
 public:
  enum class Keep { Squares, AllProducts };

  Hessian(std::size_t columns, Keep keep);
  static std::size_t bytes_for(std::size_t columns) { return columns * columns * sizeof(float); }

  /// Takes whole rows, and uses them as scratch. Rows with NaN or infinity are skipped and counted.
  void add(std::span<float> rows);

  [[nodiscard]] std::size_t columns() const { return squares_.size(); }
  [[nodiscard]] std::size_t samples() const { return samples_; }
  [[nodiscard]] std::size_t skipped() const { return skipped_; }
  /// The sum of x * x for each column: an imatrix's entry.
  [[nodiscard]] std::span<const double> squares() const { return squares_; }
  /// In these sums, rows far longer than their fellows are shortened. A few tokens, the first above
  /// all, have inputs thousands of times the usual, and would leave no weight to the rest.
  [[nodiscard]] float product(std::size_t i, std::size_t j) const {
    return i >= j ? products_[i * columns() + j] : products_[j * columns() + i];
  }

 private:
  std::vector<double> squares_;
  /// The lower triangle is in use.
  std::vector<float> products_;
  std::size_t samples_ = 0;
  std::size_t skipped_ = 0;
};

}  // namespace bitlathe
