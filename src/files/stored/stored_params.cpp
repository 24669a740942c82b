#include "files/stored/stored_params.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "codecs/codec.h"
#include "codecs/small_floats.h"
#include "core/fail.h"
#include "tensor/scale_layout.h"

namespace bitlathe {
namespace {

/// A power of two is stored as its exponent plus this.
constexpr int kExponentBias = 127;

template <class T>
std::vector<T> read_part(const std::optional<StoredTensor>& part, std::size_t first,
                         std::size_t end) {
  std::vector<T> values(part ? end - first : 0);
  if (!values.empty()) part->read(first * sizeof(T), std::as_writable_bytes(std::span(values)));
  return values;
}

std::vector<float> widened_scales(const ScaledFormat& format, std::span<const std::uint8_t> bytes) {
  std::vector<float> scales(bytes.size());
  if (format.scale_kind == ScaleKind::Fp8) {
    const float one = 1;
    kE4M3.decode(kE4M3, bytes.data(), {&one, nullptr, nullptr, bytes.size()}, scales);
  } else {
    std::ranges::transform(bytes, scales.begin(),
                           [](int byte) { return std::ldexp(1.0F, byte - kExponentBias); });
  }
  return scales;
}

std::vector<std::uint8_t> narrowed_scales(const ScaledFormat& format,
                                          std::span<const float> scales) {
  std::vector<std::uint8_t> bytes(scales.size());
  if (format.scale_kind == ScaleKind::Fp8) {
    narrow_to_small_floats(kE4M3, scales, bytes.data());
  } else {
    std::ranges::transform(scales, bytes.begin(),
                           [](float scale) { return std::ilogb(scale) + kExponentBias; });
  }
  return bytes;
}

}  // namespace

TensorMeta part_meta(Part part, const TensorMeta& codes, const Granularity& granularity) {
  if (part == ScaleDivisor) return TensorMeta::scalar(DType::F32);
  const ScaledFormat& format = *codec_of(codes.dtype()).scaled;
  DType dtype = DType::F32;
  if (part == ZeroPoints) dtype = format.lowest < 0 ? DType::I8 : DType::U8;
  if (part == Scales && format.scale_kind != ScaleKind::Float) dtype = DType::U8;
  return TensorMeta::from_shape(ScaleLayout(codes.shape(), granularity).scale_shape(), dtype);
}

QuantizationParams StoredParams::read(const StoredTensor& codes, std::size_t first,
                                      std::size_t end) const {
  const ScaledFormat& format = *codec_of(codes.meta.dtype()).scaled;
  QuantizationParams params = {
      .scales = format.scale_kind == ScaleKind::Float
                    ? read_part<float>(parts[Scales], first, end)
                    : widened_scales(format, read_part<std::uint8_t>(parts[Scales], first, end)),
      .granularity = granularity,
      .offsets = read_part<float>(parts[Offsets], first, end)};
  for (const int byte : read_part<std::uint8_t>(parts[ZeroPoints], first, end)) {
    params.zero_points.push_back(format.lowest < 0 && byte > INT8_MAX ? byte - 256 : byte);
  }
  if (parts[ScaleDivisor]) params.scale_divisor = read_part<float>(parts[ScaleDivisor], 0, 1)[0];
  try {
    if (end != first) params.validate();
    check_stored_params(codes.meta.dtype(), params);
  } catch (const Error& error) {
    fail(ErrorCode::BadFile, "the parameters of \"{}\" are damaged: {}", codes.name, error.what());
  }
  return params;
}

std::size_t StoredParams::byte_size() const {
  std::size_t bytes = 0;
  for (const auto& part : parts) bytes += part ? part->meta.byte_size() : 0;
  return bytes;
}

void write_params(DType dtype, const QuantizationParams& params, std::size_t first,
                  const Parts<std::size_t>& offsets, const ByteSink& sink) {
  const auto write = [&]<class T>(Part part, const std::vector<T>& values, std::size_t at) {
    if (offsets[part]) sink(*offsets[part] + at * sizeof(T), std::as_bytes(std::span(values)));
  };
  const ScaledFormat& format = *codec_of(dtype).scaled;
  if (format.scale_kind == ScaleKind::Float) {
    write(Scales, params.scales, first);
  } else {
    write(Scales, narrowed_scales(format, params.scales), first);
  }
  write(ZeroPoints, std::vector<std::uint8_t>(params.zero_points.begin(), params.zero_points.end()),
        first);
  write(Offsets, params.offsets, first);
  if (first == 0) write(ScaleDivisor, std::vector{params.scale_divisor}, 0);
}

DType stored_type(const StoredTensor& tensor) {
  return tensor.packed ? tensor.packed->dtype : tensor.meta.dtype();
}

std::size_t stored_size(const StoredTensor& tensor) {
  if (tensor.packed) {
    return static_cast<std::size_t>(
        std::llround(tensor.packed->bytes_per_value * static_cast<double>(tensor.meta.numel())));
  }
  return tensor.meta.byte_size() + (tensor.params ? tensor.params->byte_size() : 0);
}

}  // namespace bitlathe
