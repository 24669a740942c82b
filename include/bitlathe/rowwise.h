// Symmetric int8 with one threshold T = max(|min|, |max|) for each row, as in BigDL:
// code = floor(value / T * 127 + 0.5) within ±127, and value = code / 127 * T.
// Buffers of codes may be longer than needed. Sizes and values are checked before any is written.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "bitlathe/context.h"
#include "bitlathe/tensor_data.h"

namespace bitlathe::rowwise {

/// No values, or a non-finite one, is an error.
float find_max(std::span<const float> values);
float find_min(std::span<const float> values);

std::int8_t quantize(float value, Range range);
float dequantize(std::int8_t code, Range range);

/// With one range for all of `values`.
Range quantize(std::span<const float> values, std::span<std::int8_t> codes,
               const Context& context = Context::shared());
void dequantize(std::span<float> values, std::span<const std::int8_t> codes, Range range,
                const Context& context = Context::shared());

/// With one range for each row. `size` is {rows, columns}.
std::vector<Range> quantize(std::span<const float> values, std::span<std::int8_t> codes,
                            const Shape& size, const Context& context = Context::shared());
void dequantize(std::span<float> values, std::span<const std::int8_t> codes,
                std::span<const Range> ranges, const Shape& size,
                const Context& context = Context::shared());

/// A vector is one row; a higher rank has a row for each index of its first dimension.
std::vector<Range> quantize(const TensorData& tensor, std::span<std::int8_t> codes,
                            const Context& context = Context::shared());
void dequantize(TensorData& tensor, std::span<const std::int8_t> codes,
                std::span<const Range> ranges, const Context& context = Context::shared());

/// The sum of |before - after|.
double loss(std::span<const float> before, std::span<const float> after);
/// That sum over the sum of |before|.
double loss(const TensorData& before, const TensorData& after,
            const Context& context = Context::shared());

}  // namespace bitlathe::rowwise
