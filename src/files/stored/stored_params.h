// The quantization parameters of a tensor in a file: a few plain arrays beside its codes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string_view>

#include "bitlathe/scheme.h"
#include "files/stored/stored_tensor.h"
#include "rounding/scale_rule.h"

namespace bitlathe {

enum Part : std::uint8_t { Scales, ZeroPoints, Offsets, ScaleDivisor };

/// Their keys in a file's description, and the endings of their usual names.
inline constexpr std::array<std::string_view, 4> kPartNames = {"scale", "zero_point", "offset",
                                                               "scale_divisor"};

/// Something for each part that a tensor has.
template <class T>
using Parts = std::array<std::optional<T>, kPartNames.size()>;

/// The array that stores a part, for codes of that shape and type.
TensorMeta part_meta(Part part, const TensorMeta& codes, const Granularity& granularity);

struct StoredParams {
  Granularity granularity;
  Parts<StoredTensor> parts;

  /// Those of scales [first, end) of `codes`, checked.
  [[nodiscard]] QuantizationParams read(const StoredTensor& codes, std::size_t first,
                                        std::size_t end) const;
  [[nodiscard]] std::size_t byte_size() const;
};

/// How a quantized checkpoint holds a weight.
struct PackedForm {
  /// Ours that is most like its codes.
  DType dtype;
  /// With its scales and all else that belongs to it.
  double bytes_per_value;
  /// How the checkpoint's runtime rounds what the weight multiplies, if it does.
  std::optional<ScaleRule> inputs;
};

using ByteSink = std::function<void(std::size_t offset, std::span<const std::byte> bytes)>;

/// Writes `params` as those from scale `first` on, to parts that start at `offsets`.
void write_params(DType dtype, const QuantizationParams& params, std::size_t first,
                  const Parts<std::size_t>& offsets, const ByteSink& sink);

/// The bytes of a tensor and its parameters.
std::size_t stored_size(const StoredTensor& tensor);
DType stored_type(const StoredTensor& tensor);

}  // namespace bitlathe
