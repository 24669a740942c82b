#include "codecs/read_only.h"

#include <array>
#include <limits>

namespace bitlathe {
namespace {

/// The value of each byte.
using ByteValues = std::array<float, 256>;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr int kE8M0Bias = 127;

constexpr double power_of_two(int exponent) {
  double power = 1;
  for (; exponent > 0; --exponent) power *= 2;
  for (; exponent < 0; ++exponent) power /= 2;
  return power;
}

/// A sign, an exponent and a mantissa, with subnormals, taking every code for a number.
constexpr float small_float_value(int code, int exponent_bits, int mantissa_bits, int bias) {
  const int mantissa = code % (1 << mantissa_bits);
  const int exponent = (code >> mantissa_bits) % (1 << exponent_bits);
  const double magnitude = exponent == 0 ? mantissa * power_of_two(1 - bias - mantissa_bits)
                                         : (mantissa + (1 << mantissa_bits)) *
                                               power_of_two(exponent - bias - mantissa_bits);
  const bool is_negative = (code >> (exponent_bits + mantissa_bits)) % 2 != 0;
  return static_cast<float>(is_negative ? -magnitude : magnitude);
}

template <class ValueOf>
constexpr ByteValues tabulate(ValueOf value_of) {
  ByteValues values = {};
  for (int code = 0; code < 256; ++code) values[code] = value_of(code);
  return values;
}

constexpr ByteValues kLowE2M1 = tabulate([](int code) { return small_float_value(code, 2, 1, 1); });
constexpr ByteValues kHighE2M1 = tabulate([](int code) { return kLowE2M1[code >> 4]; });
constexpr ByteValues kE4M3Values =
    tabulate([](int code) { return code % 128 == 127 ? kNan : small_float_value(code, 4, 3, 7); });
constexpr ByteValues kE4M3FnuzValues =
    tabulate([](int code) { return code == 128 ? kNan : small_float_value(code, 4, 3, 8); });
constexpr ByteValues kE5M2FnuzValues =
    tabulate([](int code) { return code == 128 ? kNan : small_float_value(code, 5, 2, 16); });
constexpr ByteValues kE8M0Values = tabulate([](int code) {
  return code == 255 ? kNan : static_cast<float>(power_of_two(code - kE8M0Bias));
});
/// llama.cpp ignores the sign of a scale, and reads 127 as zero.
constexpr ByteValues kNvfp4Scales =
    tabulate([](int code) { return code == 127 ? 0 : small_float_value(code % 128, 4, 3, 7); });

float value_in(const ByteValues& values, std::byte code) {
  return values[static_cast<std::size_t>(code)];
}

void look_up_bytes(const ByteValues& values, const std::byte* in, std::span<float> out) {
  for (float& value : out) value = value_in(values, *in++);
}

/// The low halves of the bytes give the first half of the values.
void decode_e2m1_run(const std::byte* in, float scale, std::span<float> out) {
  const std::size_t half = out.size() / 2;
  for (std::size_t j = 0; j < half; ++j) {
    out[j] = scale * value_in(kLowE2M1, in[j]);
    out[half + j] = scale * value_in(kHighE2M1, in[j]);
  }
}

}  // namespace

void decode_gguf_nvfp4(const std::byte* in, std::span<float> out) {
  for (std::size_t first = 0; first < out.size(); first += 64, in += 36) {
    for (std::size_t run = 0; run < 4; ++run) {
      decode_e2m1_run(in + 4 + 8 * run, value_in(kNvfp4Scales, in[run]),
                      out.subspan(first + 16 * run, 16));
    }
  }
}

void decode_f8_e4m3(const std::byte* in, std::span<float> out) {
  look_up_bytes(kE4M3Values, in, out);
}

void decode_f8_e8m0(const std::byte* in, std::span<float> out) {
  look_up_bytes(kE8M0Values, in, out);
}

void decode_f8_e4m3fnuz(const std::byte* in, std::span<float> out) {
  look_up_bytes(kE4M3FnuzValues, in, out);
}

void decode_f8_e5m2fnuz(const std::byte* in, std::span<float> out) {
  look_up_bytes(kE5M2FnuzValues, in, out);
}

void decode_f4(const std::byte* in, std::span<float> out) {
  for (std::size_t i = 0; i < out.size(); ++i)
    out[i] = value_in(i % 2 == 0 ? kLowE2M1 : kHighE2M1, in[i / 2]);
}

}  // namespace bitlathe
