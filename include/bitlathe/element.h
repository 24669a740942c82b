#pragma once

#include <bit>
#include <concepts>
#include <cstdint>

#include "bitlathe/dtype.h"

namespace bitlathe {

/// One 16-bit float. Narrowing rounds to nearest, ties to even, and may give infinity.
template <DType Type>
struct HalfFloat {
  std::uint16_t bits = 0;

  HalfFloat() = default;
  explicit HalfFloat(double value);
  explicit operator float() const;

  /// By bits.
  bool operator==(const HalfFloat&) const = default;
};

using float16 = HalfFloat<DType::F16>;
using bfloat16 = HalfFloat<DType::BF16>;

/// The C++ types that tensors of plain numbers are read and written as.
template <class E>
concept Element = std::same_as<E, double> || std::same_as<E, float> || std::same_as<E, float16> ||
                  std::same_as<E, bfloat16> || (std::integral<E> && sizeof(E) <= 8);

template <Element E>
inline constexpr DType dtype_of = [] {
  using enum DType;
  if constexpr (std::same_as<E, bool>) {
    return Bool;
  } else if constexpr (std::integral<E>) {
    constexpr DType kBySize[2][4] = {{U8, U16, U32, U64}, {I8, I16, I32, I64}};
    return kBySize[std::signed_integral<E>][std::countr_zero(sizeof(E))];
  } else if constexpr (std::floating_point<E>) {
    return std::same_as<E, float> ? F32 : F64;
  } else {
    return std::same_as<E, float16> ? F16 : BF16;
  }
}();

}  // namespace bitlathe
