#include "codecs/codec.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <numeric>
#include <ostream>
#include <string>

#include "codecs/blocks/block_format.h"
#include "codecs/floats.h"
#include "codecs/integer_codes.h"
#include "codecs/normal_float.h"
#include "codecs/read_only.h"
#include "codecs/small_floats.h"
#include "core/fail.h"
#include "core/text.h"

namespace bitlathe {
namespace {

using enum CodecKind;
using enum DType;

template <const BlockFormat& kFormat>
constexpr Codec block_codec(DType dtype, std::string_view name, std::size_t values,
                            std::size_t bytes, int gguf_type, float reach) {
  Codec codec{dtype, name, Block, values, bytes, gguf_type, {}, reach * kLargestF16};
  codec.encode = [](const EncodeInput& input, std::byte* out) {
    encode_blocks(kFormat, input, out);
  };
  codec.decode = [](const std::byte* in, std::span<float> out) { decode_blocks(kFormat, in, out); };
  codec.block_format = &kFormat;
  return codec;
}

constexpr Codec scaled_codec(DType dtype, std::string_view name, const ScaledFormat& format,
                             std::string_view safetensors_type = {}) {
  const std::size_t values = 8 / std::gcd(format.bits, 8);
  Codec codec{dtype, name, Scaled, values, values * format.bits / 8, {}, safetensors_type, FLT_MAX};
  codec.scaled = &format;
  return codec;
}

// clang-format off
constexpr auto kCodecs = std::to_array<Codec>({
    // dtype    name        kind  values bytes gguf safetensors largest
    {F64,       "f64",      Float,     1,   8, 28, "F64",  FLT_MAX,      encode_f64,  decode_f64},
    {F32,       "f32",      Float,     1,   4,  0, "F32",  FLT_MAX,      encode_f32,  decode_f32},
    {F16,       "f16",      Float,     1,   2,  1, "F16",  kLargestF16,  encode_f16,  decode_f16},
    {BF16,      "bf16",     Float,     1,   2, 30, "BF16", kLargestBf16, encode_bf16, decode_bf16},
    {I64,       "i64",      Integer,   1,   8, 27, "I64"},
    {I32,       "i32",      Integer,   1,   4, 26, "I32"},
    {I16,       "i16",      Integer,   1,   2, 25, "I16"},
    {I8,        "i8",       Integer,   1,   1, 24, "I8"},
    {U64,       "u64",      Integer,   1,   8, {}, "U64"},
    {U32,       "u32",      Integer,   1,   4, {}, "U32"},
    {U16,       "u16",      Integer,   1,   2, {}, "U16"},
    {U8,        "u8",       Integer,   1,   1, {}, "U8"},
    {Bool,      "bool",     Integer,   1,   1, {}, "BOOL"},

    scaled_codec(QInt2,   "int2",     kSignedCodes<2>),
    scaled_codec(QInt3,   "int3",     kSignedCodes<3>),
    scaled_codec(QInt4,   "int4",     kSignedCodes<4>),
    scaled_codec(QInt5,   "int5",     kSignedCodes<5>),
    scaled_codec(QInt6,   "int6",     kSignedCodes<6>),
    scaled_codec(QInt7,   "int7",     kSignedCodes<7>),
    scaled_codec(QInt8,   "int8",     kSignedCodes<8>),
    scaled_codec(QUInt2,  "uint2",    kUnsignedCodes<2>),
    scaled_codec(QUInt3,  "uint3",    kUnsignedCodes<3>),
    scaled_codec(QUInt4,  "uint4",    kUnsignedCodes<4>),
    scaled_codec(QUInt5,  "uint5",    kUnsignedCodes<5>),
    scaled_codec(QUInt6,  "uint6",    kUnsignedCodes<6>),
    scaled_codec(QUInt7,  "uint7",    kUnsignedCodes<7>),
    scaled_codec(QUInt8,  "uint8",    kUnsignedCodes<8>),
    scaled_codec(MXFP4,   "mxfp4",    kMxfp4),
    scaled_codec(NVFP4,   "nvfp4",    kNvfp4),
    scaled_codec(NF4,     "nf4",      kNf4),
    scaled_codec(Fp8E4M3, "fp8_e4m3", kE4M3, "F8_E4M3"),
    scaled_codec(Fp8E5M2, "fp8_e5m2", kE5M2, "F8_E5M2"),
    scaled_codec(Fp4E2M1, "fp4_e2m1", kE2M1),

    // The last number is the largest magnitude, for a scale of 1.
    block_codec<kQ4_0>(Q4_0,   "q4_0",     32,  18,  2,    8),
    block_codec<kQ4_1>(Q4_1,   "q4_1",     32,  20,  3,    1),
    block_codec<kQ5_0>(Q5_0,   "q5_0",     32,  22,  6,   16),
    block_codec<kQ5_1>(Q5_1,   "q5_1",     32,  24,  7,    1),
    block_codec<kQ8_0>(Q8_0,   "q8_0",     32,  34,  8,  127),
    block_codec<kQ2_K>(Q2_K,   "q2_k",    256,  84, 10,   15),
    block_codec<kQ3_K>(Q3_K,   "q3_k",    256, 110, 11,  128),
    block_codec<kQ4_K>(Q4_K,   "q4_k",    256, 144, 12,   63),
    block_codec<kQ5_K>(Q5_K,   "q5_k",    256, 176, 13,   63),
    block_codec<kQ6_K>(Q6_K,   "q6_k",    256, 210, 14, 4096),
    block_codec<kIq2S>(IQ2_S,  "iq2_s",   256,  82, 22,  128),
    block_codec<kIq3Xxs>(IQ3_XXS, "iq3_xxs", 256, 98, 18, 384),
    block_codec<kIq3S>(IQ3_S,  "iq3_s",   256, 110, 21,  384),
    block_codec<kIq4Nl>(IQ4_NL, "iq4_nl",   32,  18, 20,  127),
    block_codec<kIq4Xs>(IQ4_XS, "iq4_xs",  256, 136, 23, 4064),
    block_codec<kIq1S>(IQ1_S,  "iq1_s",   256,  50, 19,    8),
    block_codec<kIq1M>(IQ1_M,  "iq1_m",   256,  56, 29,    8),
    block_codec<kIq2Xxs>(IQ2_XXS, "iq2_xxs", 256, 66, 16, 64),
    block_codec<kIq2Xs>(IQ2_XS, "iq2_xs", 256,  74, 17,  128),
    block_codec<kTq1_0>(TQ1_0, "tq1_0",   256,  54, 34,    1),
    block_codec<kTq2_0>(TQ2_0, "tq2_0",   256,  66, 35,    1),
    block_codec<kQ1_0>(Q1_0,   "q1_0",    128,  18, 41,    1),
    block_codec<kGgufMxfp4>(GgufMxfp4, "gguf_mxfp4", 32, 17, 39, 4096),
    {GgufNvfp4, "gguf_nvfp4", Block,       64,  36, 40, {}, 0, nullptr, decode_gguf_nvfp4},
    block_codec<kQ2_0>(Q2_0,   "q2_0",     64,  18, 42,    1),

    {F8_E4M3,     "f8_e4m3",     Block,   1,  1, 43, {},            0, nullptr, decode_f8_e4m3},
    {F8_E8M0,     "f8_e8m0",     Foreign, 1,  1, {}, "F8_E8M0",     0, nullptr, decode_f8_e8m0},
    {F8_E4M3FNUZ, "f8_e4m3fnuz", Foreign, 1,  1, {}, "F8_E4M3FNUZ", 0, nullptr, decode_f8_e4m3fnuz},
    {F8_E5M2FNUZ, "f8_e5m2fnuz", Foreign, 1,  1, {}, "F8_E5M2FNUZ", 0, nullptr, decode_f8_e5m2fnuz},
    {F4,          "f4",          Foreign, 2,  1, {}, "F4",          0, nullptr, decode_f4},
    {F6_E2M3,     "f6_e2m3",     Foreign, 4,  3, {}, "F6_E2M3"},
    {F6_E3M2,     "f6_e3m2",     Foreign, 4,  3, {}, "F6_E3M2"},
    {C64,         "c64",         Foreign, 1,  8, {}, "C64"},
});
// clang-format on

static_assert(std::ranges::all_of(kCodecs,
                                  [](const Codec& row) {
                                    return &kCodecs[std::size_t(row.dtype)] == &row;
                                  }),
              "the rows follow the order of DType");

template <class Key, class Member>
const Codec* find_by(Member Codec::* member, const Key& key) {
  const auto* const row = std::ranges::find_if(
      kCodecs, [&](const Codec& candidate) { return candidate.*member == key; });
  return row == kCodecs.end() ? nullptr : row;
}

}  // namespace

std::span<const Codec> all_codecs() { return kCodecs; }

const Codec& codec_of(DType dtype) {
  const auto index = static_cast<std::size_t>(dtype);
  if (index >= kCodecs.size()) fail(ErrorCode::InvalidArgument, "{} is not a DType", index);
  return kCodecs[index];
}

const Codec* find_codec(std::string_view name) { return find_by(&Codec::name, lower_case(name)); }

const Codec* find_gguf_codec(int gguf_type) { return find_by(&Codec::gguf_type, gguf_type); }

const Codec* find_safetensors_codec(std::string_view safetensors_type) {
  return safetensors_type.empty() ? nullptr : find_by(&Codec::safetensors_type, safetensors_type);
}

std::string_view dtype_name(DType dtype) { return codec_of(dtype).name; }

DType dtype_from_name(std::string_view name) {
  const Codec* codec = find_codec(name);
  if (codec == nullptr) {
    fail(ErrorCode::InvalidArgument, "no type is named \"{}\"; `bitlathe schemes` lists them",
         name);
  }
  return codec->dtype;
}

std::size_t block_values(DType dtype) { return codec_of(dtype).block_values; }

std::size_t block_bytes(DType dtype) { return codec_of(dtype).block_bytes; }

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << dtype_name(dtype); }

}  // namespace bitlathe
