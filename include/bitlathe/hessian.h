// Quantizing a matrix with error feedback, as GPTQ does. Plain rounding keeps each weight close to
// what it was. Error feedback keeps the matrix's products with real inputs close instead: the
// columns are rounded one by one, and those still to come make up for each error.
#pragma once

#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "bitlathe/context.h"
#include "bitlathe/scheme.h"
#include "bitlathe/tensor_data.h"

namespace bitlathe {

/// H, the sum of x x' over the inputs x that a matrix multiplies. Rounding a row of that matrix
/// with the error e adds e' H e to the squared error of its products.
class Hessian {
 public:
  /// The diagonal alone is what llama.cpp calls an imatrix. It weighs errors but cannot feed them
  /// back.
  enum class Form { Full, Diagonal };
  static constexpr std::size_t kMostColumns = std::size_t{1} << 17;

  /// The full form takes 4 * columns * columns bytes.
  explicit Hessian(std::size_t columns, Form form = Form::Full);
  /// From sums made elsewhere: a symmetric matrix, and the number of inputs that it adds up.
  static Hessian from_matrix(const TensorData& matrix, std::size_t num_samples,
                             std::size_t num_skipped = 0);

  /// Adds a batch of inputs, of any float type and the shape [..., columns].
  ///
  /// An input with NaN or infinity is skipped and counted. One more than 4 times as long as the
  /// batch's median is shortened to that: in language models a few tokens have inputs thousands of
  /// times the usual, and would leave no weight to the rest.
  void update(const TensorData& inputs, const Context& context = Context::shared());
  void update(std::span<const float> inputs, const Context& context = Context::shared());
  /// Adds what `other` has seen. It must have the same columns and form.
  void merge(const Hessian& other);

  [[nodiscard]] std::size_t columns() const { return squares_.size(); }
  [[nodiscard]] std::size_t num_samples() const { return samples_; }
  [[nodiscard]] std::size_t num_skipped() const { return skipped_; }
  /// The sum of x * x for each column, with no input shortened.
  [[nodiscard]] std::span<const double> squares() const { return squares_; }
  /// Both indexes are below columns().
  [[nodiscard]] float at(std::size_t i, std::size_t j) const {
    if (products_.empty()) return i == j ? static_cast<float>(squares_[i]) : 0;
    if (i < j) std::swap(i, j);
    const std::size_t first = i - i % band_;
    return j >= first ? products_[i * band_ + j - first] : 0;
  }
  /// A copy, as F32 [columns, columns].
  [[nodiscard]] TensorData matrix() const;

 private:
  friend struct HessianAccess;

  std::vector<double> squares_;
  /// Products are kept within each band of this many columns. Usually there is one band.
  std::size_t band_;
  /// [columns, band_]: a square for each band, of which the lower triangle is in use.
  std::vector<float> products_;
  /// The part of the diagonal that damping spares. Empty if there is none.
  std::vector<double> emphasized_;
  std::size_t samples_ = 0;
  std::size_t skipped_ = 0;
};

/// Quantizes a float matrix [outputs, columns] to any scheme, GGUF blocks included. Separate scales
/// are those that plain `quantize` chooses, and only the codes differ.
TensorData quantize(const TensorData& matrix, const Scheme& scheme, const Hessian& hessian,
                    const Context& context = Context::shared());

}  // namespace bitlathe
