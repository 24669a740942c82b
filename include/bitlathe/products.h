// Matrix products on quantized operands. Results are F32, and do not depend on the thread count.
// docs/compute.md says which pairings run on integer kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "bitlathe/context.h"
#include "bitlathe/quantized_matrix.h"
#include "bitlathe/tensor_data.h"

namespace bitlathe {

enum class WeightLayout : std::uint8_t {
  InputsByOutputs,  ///< The right side of a product.
  OutputsByInputs,  ///< The matrix of a matrix-vector product, and PyTorch's Linear.
};

/// What becomes of float activations that meet integer weights. Weights of 4 bits or fewer take 8
/// bits for either of the last two, since that costs them nothing.
enum class Activations : std::uint8_t {
  Exact,  ///< They stay floats.
  Int7,   ///< Each row is quantized by its own range to 128 levels, which is fastest.
  Int8,   ///< To 256 levels: as fast with VNNI or on Arm, and slower on other x86 CPUs.
};

struct WeightStorage;

/// A matrix of any quantized or float type, arranged once for many products. It cannot change:
/// copies share their bytes, and any number of threads may use it at once.
class PackedWeights {
 public:
  PackedWeights(const TensorData& matrix, WeightLayout layout,
                const Context& context = Context::shared());

  [[nodiscard]] std::size_t inputs() const noexcept;
  [[nodiscard]] std::size_t outputs() const noexcept;
  /// The memory that it holds.
  [[nodiscard]] std::size_t byte_size() const;
  /// The matrix that it was made from.
  [[nodiscard]] TensorData unpack() const;

 private:
  friend struct WeightStorage;
  std::shared_ptr<const WeightStorage> storage_;
};

/// [..., inputs] gives [..., outputs]. With Exact, or a quantized `left`, the result is the product
/// of the dequantized operands, up to float rounding. Otherwise a row that is not finite gives NaN.
TensorData quantized_matmul(const TensorData& left, const PackedWeights& right,
                            Activations activations = Activations::Exact,
                            const Context& context = Context::shared());

/// The products of the dequantized operands, which may be of any quantized or float types. The
/// first two pack their matrix on every call.
TensorData quantized_matmul(const TensorData& left, const TensorData& right,
                            const Context& context = Context::shared());
TensorData quantized_matvec(const TensorData& matrix, const TensorData& vector,
                            const Context& context = Context::shared());
float quantized_dot(const TensorData& left, const TensorData& right,
                    const Context& context = Context::shared());

TensorData quantized_matmul(const QuantizedMatrix& left, const MatrixParams& left_params,
                            const QuantizedMatrix& right, const MatrixParams& right_params,
                            const Context& context = Context::shared());
TensorData quantized_matvec(const QuantizedMatrix& matrix, const MatrixParams& matrix_params,
                            const QuantizedVector& vector, const MatrixParams& vector_params,
                            const Context& context = Context::shared());
float quantized_dot(const QuantizedVector& left, const MatrixParams& left_params,
                    const QuantizedVector& right, const MatrixParams& right_params,
                    const Context& context = Context::shared());

}  // namespace bitlathe
