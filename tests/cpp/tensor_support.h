// Helpers for the tests of the tensor library.
#pragma once

#include <cmath>
#include <sstream>

#include "bitlathe/tensor_data.h"
#include "support.h"

namespace bitlathe::testing {

using Ints = std::vector<int>;
using enum DType;

MATCHER_P(near, expected, "") {
  return std::abs(double(arg) - expected) <= 1e-6 * std::abs(expected);
}

template <class T>
std::string printed(const T& value) {
  std::ostringstream text;
  text << value;
  return text.str();
}

inline TensorData weights(const Shape& shape, unsigned seed = 1, float scale = 0.05F) {
  return {weight_like(TensorMeta::from_shape(shape, F32).numel(), seed, scale), shape};
}

inline TensorData transposed(const TensorData& matrix) {
  const Shape& shape = matrix.shape();
  return matrix.view(
      TensorMeta::from_shape_and_strides({shape[1], shape[0]}, {1, shape[1]}, 0, matrix.dtype()));
}

}  // namespace bitlathe::testing

#define EXPECT_FAILS(expression, ...) \
  EXPECT_THAT([&] { static_cast<void>(expression); }, fails_with(ErrorCode::__VA_ARGS__))
