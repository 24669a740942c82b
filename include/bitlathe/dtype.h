#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <string_view>

namespace bitlathe {

/// How a tensor's elements are stored. The numbers behind the names are not stable: store names.
enum class DType : std::uint8_t {
  // Plain numbers.
  F64,
  F32,
  F16,
  BF16,
  I64,
  I32,
  I16,
  I8,
  U64,
  U32,
  U16,
  U8,
  Bool,

  // Codes that mean a number only with the tensor's quantization parameters. Those of fewer than
  // 8 bits are packed, lowest bits first.
  QInt2,
  QInt3,
  QInt4,
  QInt5,
  QInt6,
  QInt7,
  QInt8,
  QUInt2,
  QUInt3,
  QUInt4,
  QUInt5,
  QUInt6,
  QUInt7,
  QUInt8,
  MXFP4,
  NVFP4,
  NF4,

  // Small floats, which are codes if the tensor has parameters, and otherwise plain numbers.
  Fp8E4M3,
  Fp8E5M2,
  Fp4E2M1,

  // GGUF blocks, which hold their own scales.
  Q4_0,
  Q4_1,
  Q5_0,
  Q5_1,
  Q8_0,
  Q2_K,
  Q3_K,
  Q4_K,
  Q5_K,
  Q6_K,
  IQ2_S,
  IQ3_XXS,
  IQ3_S,
  IQ4_NL,
  IQ4_XS,

  // More GGUF types, most of fewer bits. GgufNvfp4 and F8_E4M3 are decoded, but never encoded.
  IQ1_S,
  IQ1_M,
  IQ2_XXS,
  IQ2_XS,
  TQ1_0,
  TQ2_0,
  Q1_0,
  GgufMxfp4,
  GgufNvfp4,
  Q2_0,
  F8_E4M3,

  // Types of safetensors that are never encoded. The first four can be decoded.
  F8_E8M0,
  F8_E4M3FNUZ,
  F8_E5M2FNUZ,
  F4,
  F6_E2M3,
  F6_E3M2,
  C64,
};

/// The lower-case name that commands, reports and files use: "f32", "int8", "q4_k".
std::string_view dtype_name(DType dtype);

/// The inverse of dtype_name, ignoring case.
DType dtype_from_name(std::string_view name);

/// The smallest unit of storage: how many values, in how many bytes. Each row starts a new one.
std::size_t block_values(DType dtype);
std::size_t block_bytes(DType dtype);

std::ostream& operator<<(std::ostream& out, DType dtype);

}  // namespace bitlathe
