// The one table that describes every DType.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string_view>

#include "bitlathe/dtype.h"

namespace bitlathe {

struct BlockFormat;
struct ScaledFormat;

enum class CodecKind {
  Float,    ///< Plain floating point.
  Integer,  ///< Plain integers, and Bool.
  Scaled,   ///< Codes whose scales are kept beside them, in QuantizationParams.
  Block,    ///< GGUF blocks.
  Foreign,  ///< Numbers of other tools' safetensors files, which are only copied or decoded.
};

/// Whole rows of finite values, none larger than the codec's `largest`.
struct EncodeInput {
  std::span<const float> values;
  /// Empty, or a finite weight >= 0 for each column: how much that column's error matters.
  std::span<const float> importance = {};
};

/// Kernels neither allocate nor throw, and their bytes need no alignment.
using EncodeFunction = void (*)(const EncodeInput& input, std::byte* out);
using DecodeFunction = void (*)(const std::byte* in, std::span<float> out);

struct Codec {
  DType dtype;
  std::string_view name;
  CodecKind kind;
  /// The smallest unit of storage. Each row of a tensor starts a new one.
  std::size_t block_values;
  std::size_t block_bytes;
  std::optional<int> gguf_type = {};
  std::string_view safetensors_type = {};
  /// The largest magnitude that `encode` takes.
  float largest = 0;
  /// Null where the bytes alone do not give the values, or bitlathe cannot do it.
  EncodeFunction encode = nullptr;
  DecodeFunction decode = nullptr;
  /// The separate steps of `encode`, for block types.
  const BlockFormat* block_format = nullptr;
  /// The kernels and limits of scaled types.
  const ScaledFormat* scaled = nullptr;

  /// Whether each element is a C++ number of its own.
  [[nodiscard]] constexpr bool is_plain() const {
    return kind == CodecKind::Float || kind == CodecKind::Integer;
  }
  [[nodiscard]] constexpr std::size_t row_bytes(std::size_t values) const {
    return (values + block_values - 1) / block_values * block_bytes;
  }
  [[nodiscard]] constexpr double bits_per_value() const {
    return 8.0 * static_cast<double>(block_bytes) / static_cast<double>(block_values);
  }
};

std::span<const Codec> all_codecs();
const Codec& codec_of(DType dtype);

/// Each gives null if no row matches. Names ignore case.
const Codec* find_codec(std::string_view name);
const Codec* find_gguf_codec(int gguf_type);
const Codec* find_safetensors_codec(std::string_view safetensors_type);

}  // namespace bitlathe
