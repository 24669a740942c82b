// Lets std::format print what operator<< prints. It stands apart because <format> is slow to
// compile.
#pragma once

#include <concepts>
#include <format>
#include <sstream>
#include <string>

#include "bitlathe/calibration.h"
#include "bitlathe/error_measures.h"
#include "bitlathe/quantized_matrix.h"

namespace bitlathe::detail {

template <class T, class... Types>
concept OneOf = (std::same_as<T, Types> || ...);

template <class T>
concept Printed =
    OneOf<T, AsymmetricScale, CalibrationData, Device, Distribution, DType, ErrorMeasures,
          Granularity, Histogram, Mapping, MatrixParams, QuantizationMethod, QuantizationParams,
          QuantizedData2D, QuantizedMatrix, QuantizedVector, Range, RangeMethod, Rounding, Scheme,
          TensorData, TensorMeta, Tolerance>;

}  // namespace bitlathe::detail

// The standard allows this for our own types.
template <bitlathe::detail::Printed T>
// NOLINTNEXTLINE(bugprone-std-namespace-modification)
struct std::formatter<T> : std::formatter<std::string> {
  auto format(const T& value, auto& context) const {
    std::ostringstream text;
    text << value;
    return std::formatter<std::string>::format(text.str(), context);
  }
};
