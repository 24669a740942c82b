// Quantizing, restoring and measuring whole tensors. Input is any float type, with any strides.
// Results are contiguous, and the same for every thread count and SIMD target. NaN or infinity in
// what is to be quantized is a NonFinite error that names the first.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "bitlathe/context.h"
#include "bitlathe/error_measures.h"
#include "bitlathe/scheme.h"
#include "bitlathe/tensor_data.h"

namespace bitlathe {

/// The extremes of each set of values that would share a scale, in the order of the scales.
std::vector<Range> find_ranges(const TensorData& tensor, const Granularity& granularity,
                               const Context& context = Context::shared());

/// The parameters that fit each range to the scheme's codes.
QuantizationParams choose_params(std::span<const Range> ranges, const Scheme& scheme);

/// With parameters chosen from the data's ranges.
TensorData quantize(const TensorData& tensor, const Scheme& scheme,
                    const Context& context = Context::shared());
/// With given parameters, which bring their own granularity. Codes saturate at the scheme's limits.
TensorData quantize(const TensorData& tensor, const Scheme& scheme, QuantizationParams params,
                    const Context& context = Context::shared());
/// As ONNX's QuantizeLinear: ties to even, saturating at the limits of `dtype`.
TensorData quantize(const TensorData& tensor, DType dtype, QuantizationParams params,
                    const Context& context = Context::shared());

/// The values of a quantized or float tensor, as F32.
TensorData dequantize(const TensorData& tensor, const Context& context = Context::shared());

/// The same, into the caller's buffer, which must not overlap the input and must hold exactly the
/// result: `TensorMeta::from_shape(shape, dtype).byte_size()` bytes. The first returns a view of
/// it with the chosen parameters. After an error in the values its contents are unspecified.
TensorData quantize_into(const TensorData& tensor, const Scheme& scheme, std::span<std::byte> out,
                         const Context& context = Context::shared());
void quantize_into(const TensorData& tensor, const Scheme& scheme, const QuantizationParams& params,
                   std::span<std::byte> out, const Context& context = Context::shared());
void dequantize_into(const TensorData& tensor, std::span<float> out,
                     const Context& context = Context::shared());
/// TensorData::convert_dtype, likewise.
void convert_into(const TensorData& tensor, DType dtype, std::span<std::byte> out,
                  const Context& context = Context::shared());

/// Quantizes and dequantizes, keeping the shape and the float type.
TensorData fake_quantize(const TensorData& tensor, const Scheme& scheme,
                         const Context& context = Context::shared());
TensorData fake_quantize(const TensorData& tensor, const Scheme& scheme, QuantizationParams params,
                         const Context& context = Context::shared());

/// Compares two tensors of one shape and any types as F32, with no copy of either. A value is
/// clipped if `restored` has parameters and is further from it than rounding explains.
ErrorMeasures measure_error(const TensorData& original, const TensorData& restored,
                            const Context& context = Context::shared());

}  // namespace bitlathe
