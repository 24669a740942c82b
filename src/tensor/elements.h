// Single elements of the plain types.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <type_traits>

#include "bitlathe/element.h"
#include "core/fail.h"

namespace bitlathe {

/// Calls `visit(E())` with the C++ type of a plain dtype.
template <class Visit>
void with_element_type(DType dtype, Visit visit) {
  const auto among = [&]<class... E>(E... element) {
    return ((dtype_of<E> == dtype && (visit(element), true)) || ...);
  };
  if (!among(double(), float(), float16(), bfloat16(), std::int64_t(), std::int32_t(),
             std::int16_t(), std::int8_t(), std::uint64_t(), std::uint32_t(), std::uint16_t(),
             std::uint8_t(), bool())) {
    fail(ErrorCode::TypeMismatch, "{} is not a plain type of element", dtype_name(dtype));
  }
}

/// The widest type of E's sort, which holds it exactly.
template <class E>
using Wide = std::conditional_t<std::signed_integral<E>, std::int64_t,
                                std::conditional_t<std::integral<E>, std::uint64_t, double>>;

/// Element `index` of bytes that need no alignment.
template <Element E>
Wide<E> load_wide(const std::byte* bytes, std::size_t index) {
  if constexpr (std::same_as<E, bool>) {
    return bytes[index] != std::byte{0};
  } else {
    E element;
    std::memcpy(&element, bytes + index * sizeof(E), sizeof(E));
    if constexpr (std::is_class_v<E>) {
      return static_cast<float>(element);
    } else {
      return element;
    }
  }
}

/// The nearest float with an odd last bit, if not exact: narrowing it again rounds as if only once.
float round_to_odd(long double value);

/// Converts between plain dtypes. Stops at the first element that `to` cannot hold, and gives it.
std::optional<std::size_t> convert_elements(DType from, const std::byte* in, std::size_t count,
                                            DType to, std::byte* out);

/// With the fewest digits that read back as the same element.
std::string element_text(DType dtype, const std::byte* bytes, std::size_t index);

}  // namespace bitlathe
