#include <fmt/ranges.h>

#include <cfloat>
#include <cmath>
#include <cstring>
#include <ostream>

#include "bitlathe/quantize.h"
#include "codecs/codec.h"
#include "core/fail.h"
#include "tensor/elements.h"

namespace bitlathe {
namespace {

/// Lists the first few of `count` positions that fail, with what `describe` says of each.
template <class Passes, class Describe>
void assert_each(std::string_view claim, std::size_t count, Passes passes, Describe describe) {
  constexpr std::size_t kListed = 5;
  std::string list;
  std::size_t failures = 0;
  for (std::size_t i = 0; i < count; ++i) {
    if (passes(i) || ++failures > kListed) continue;
    list += fmt::format("\n  position {}: {}", i, describe(i));
  }
  if (failures > kListed) list += fmt::format("\n  and {} more", failures - kListed);
  if (failures != 0) fail(ErrorCode::AssertionFailed, "{}:{}", claim, list);
}

void assert_same_shape(const TensorData& a, const TensorData& b) {
  if (a.shape() != b.shape()) {
    fail(ErrorCode::AssertionFailed, "the shapes differ: {} and {}", a.shape(), b.shape());
  }
}

std::string text_at(const TensorData& plain, std::size_t index) {
  return element_text(plain.dtype(), plain.as_bytes().data(), index);
}

/// Both are contiguous, and of one plain type and one size.
void assert_same_bits(std::string_view claim, const TensorData& a, const TensorData& b) {
  const std::size_t size = codec_of(a.dtype()).block_bytes;
  const std::byte* left = a.as_bytes().data();
  const std::byte* right = b.as_bytes().data();
  assert_each(
      claim, a.num_elements(),
      [&](std::size_t i) { return std::memcmp(left + i * size, right + i * size, size) == 0; },
      [&](std::size_t i) { return text_at(a, i) + " != " + text_at(b, i); });
}

/// No list stands for `count` zeros.
template <class T>
void assert_same_list(std::string_view claim, std::vector<T> a, std::vector<T> b,
                      std::size_t count) {
  a.resize(count);
  b.resize(count);
  assert_same_bits(claim, TensorData::borrow(a, {count}), TensorData::borrow(b, {count}));
}

void assert_same_codes(const TensorData& a, const TensorData& b) {
  if (a.is_quantized() != b.is_quantized() || a.scheme() != b.scheme()) {
    fail(ErrorCode::AssertionFailed, "the schemes differ: {} and {}", a.scheme().name(),
         b.scheme().name());
  }
  const auto& left = a.meta().quantization();
  const auto& right = b.meta().quantization();
  if (!left) {
    const TensorMeta bytes = TensorMeta::from_shape({a.meta().byte_size()}, DType::U8);
    assert_same_bits("the blocks' bytes differ", a.view(bytes), b.view(bytes));
    return;
  }
  const std::size_t count = left->scales.size();
  assert_same_list("the scales differ", left->scales, right->scales, count);
  assert_same_list("the zero points differ", left->zero_points, right->zero_points, count);
  assert_same_list("the offsets differ", left->offsets, right->offsets, count);
  assert_same_list<float>("the scale divisors differ", {left->scale_divisor},
                          {right->scale_divisor}, 1);
  assert_same_bits("the codes differ", a.codes(), b.codes());
}

/// A contiguous tensor of the same numbers, in a type that C++ has.
TensorData plain_values(const TensorData& data) {
  return codec_of(data.dtype()).is_plain() ? data.contiguous() : dequantize(data);
}

// long double holds every 64-bit integer and every double.
template <class Inside>
void assert_inside(const TensorData& data, const std::string& range, Inside inside) {
  const TensorData values = plain_values(data);
  const std::byte* bytes = values.as_bytes().data();
  std::vector<bool> passes(values.num_elements());
  with_element_type(values.dtype(), [&]<class E>(E) {
    for (std::size_t i = 0; i < passes.size(); ++i) passes[i] = inside(load_wide<E>(bytes, i));
  });
  assert_each(
      "values are outside " + range, passes.size(),
      [&](std::size_t i) -> bool { return passes[i]; },
      [&](std::size_t i) { return text_at(values, i); });
}

}  // namespace

Tolerance Tolerance::rel_abs(double rel, double abs) {
  if (!(rel >= 0 && rel <= 1 && abs >= 0)) {
    fail(ErrorCode::InvalidArgument,
         "a tolerance has rel {} and abs {}; it needs rel from 0 to 1, and abs of 0 or more", rel,
         abs);
  }
  return {rel, abs};
}

Tolerance Tolerance::default_for(DType dtype) {
  double epsilon = 0;
  double smallest_normal = 0;
  with_element_type(dtype, [&]<class E>(E) {
    if constexpr (std::is_class_v<E>) {
      epsilon = std::same_as<E, float16> ? 0x1p-10 : 0x1p-7;
      smallest_normal = std::same_as<E, float16> ? 0x1p-14 : FLT_MIN;
    } else if constexpr (std::floating_point<E>) {
      epsilon = std::numeric_limits<E>::epsilon();
      smallest_normal = std::numeric_limits<E>::min();
    }
  });
  return {64 * epsilon, 16 * smallest_normal};
}

void TensorData::assert_eq(const TensorData& other, bool strict) const {
  assert_same_shape(*this, other);
  if (is_quantized() || other.is_quantized()) {
    assert_same_codes(*this, other);
    return;
  }
  if (strict && dtype() != other.dtype()) {
    fail(ErrorCode::AssertionFailed, "the dtypes differ: {} and {}", dtype_name(dtype()),
         dtype_name(other.dtype()));
  }
  TensorData converted;
  try {
    converted = other.convert_dtype(dtype());
  } catch (const Error& error) {
    fail(ErrorCode::AssertionFailed, "the elements differ: {}", error.what());
  }
  assert_same_bits("the elements differ", plain_values(*this), plain_values(converted));
}

void TensorData::assert_approx_eq_as(DType type, const TensorData& other,
                                     const Tolerance& tolerance) const {
  assert_same_shape(*this, other);
  const TensorData a = plain_values(*this).convert_dtype(type);
  const TensorData b = plain_values(other).convert_dtype(type);
  const std::vector<double> xs = a.iter<double>();
  const std::vector<double> ys = b.iter<double>();
  const double largest = type == DType::F64 ? DBL_MAX : codec_of(type).largest;
  const auto allowed = [&](std::size_t i) {
    return std::max(tolerance.abs(), tolerance.rel() * std::min(std::abs(xs[i] + ys[i]), largest));
  };
  assert_each(
      "the elements are not close", xs.size(),
      [&](std::size_t i) {
        return xs[i] == ys[i] || (std::isnan(xs[i]) && std::isnan(ys[i])) ||
               std::abs(xs[i] - ys[i]) < allowed(i);
      },
      [&](std::size_t i) {
        return fmt::format("{} != {}, with a tolerance of {:.3g}", text_at(a, i), text_at(b, i),
                           allowed(i));
      });
}

void TensorData::assert_within_range(long double low, long double high) const {
  assert_inside(*this, fmt::format("[{}, {})", double(low), double(high)),
                [&](long double value) { return value >= low && value < high; });
}

void TensorData::assert_within_range_inclusive(long double low, long double high) const {
  assert_inside(*this, fmt::format("[{}, {}]", double(low), double(high)),
                [&](long double value) { return value >= low && value <= high; });
}

std::ostream& operator<<(std::ostream& out, const Tolerance& tolerance) {
  return out << fmt::format("Tolerance {{ rel: {}, abs: {} }}", tolerance.rel(), tolerance.abs());
}

}  // namespace bitlathe
