#include "tensor/elements.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>

#include "codecs/codec.h"
#include "core/text.h"

namespace bitlathe {
namespace {

template <Element E, class W>
std::optional<E> narrow(W value) {
  if constexpr (std::same_as<E, bool>) {
    return value != 0;
  } else if constexpr (std::is_class_v<E>) {
    return E(round_to_odd(value));
  } else if constexpr (std::floating_point<E>) {
    return static_cast<E>(value);
  } else if constexpr (std::integral<W>) {
    return std::in_range<E>(value) ? std::optional(static_cast<E>(value)) : std::nullopt;
  } else {
    // Both bounds are exact in double: 0 or a power of two.
    constexpr auto kLowest = static_cast<double>(std::numeric_limits<E>::min());
    constexpr auto kBeyond = 2 * static_cast<double>(E{1} << (std::numeric_limits<E>::digits - 1));
    const bool fits = value - kLowest > -1 && value < kBeyond;
    return fits ? std::optional(static_cast<E>(value)) : std::nullopt;
  }
}

template <class W>
std::optional<std::size_t> store_wide(std::span<const W> values, DType to, std::byte* out) {
  std::optional<std::size_t> misfit;
  with_element_type(to, [&]<class E>(E) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      const std::optional<E> element = narrow<E>(values[i]);
      if (!element) {
        misfit = i;
        return;
      }
      std::memcpy(out + i * sizeof(E), &*element, sizeof(E));
    }
  });
  return misfit;
}

/// The double that has the element's shortest digits as its own.
template <class E>
double shortest_decimal(double value) {
  if constexpr (std::same_as<E, double>) {
    return value;
  } else if constexpr (std::same_as<E, float>) {
    return *parse_number<double>(fmt::format("{}", static_cast<float>(value)));
  } else {
    for (int decimals = 0;; ++decimals) {
      const double decimal = *parse_number<double>(fmt::format("{:.{}e}", value, decimals));
      if (E(decimal) == E(value)) return decimal;
    }
  }
}

template <class E>
std::string float_text(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value < 0 ? "-inf" : "inf";
  // fmt turns to exponents at the same magnitudes, but writes them as 1e-05 and 1e+16.
  std::string text = fmt::format("{}", shortest_decimal<E>(value));
  const std::size_t mark = text.find('e');
  if (mark == std::string::npos) return contains(text, ".") ? text : text + ".0";
  return fmt::format("{}e{}", text.substr(0, mark), std::stoi(text.substr(mark + 1)));
}

}  // namespace

float round_to_odd(long double value) {
  const auto nearest = static_cast<float>(value);
  if (nearest == value || std::isnan(nearest)) return nearest;
  const std::uint32_t overshoot = std::abs(nearest) > std::abs(value) ? 1 : 0;
  return std::bit_cast<float>((std::bit_cast<std::uint32_t>(nearest) - overshoot) | 1);
}

template <DType Type>
HalfFloat<Type>::HalfFloat(double value) {
  const float odd = round_to_odd(value);
  codec_of(Type).encode({std::span(&odd, 1)}, reinterpret_cast<std::byte*>(&bits));
}

template <DType Type>
HalfFloat<Type>::operator float() const {
  float value = 0;
  codec_of(Type).decode(reinterpret_cast<const std::byte*>(&bits), std::span(&value, 1));
  return value;
}

template struct HalfFloat<DType::F16>;
template struct HalfFloat<DType::BF16>;

std::optional<std::size_t> convert_elements(DType from, const std::byte* in, std::size_t count,
                                            DType to, std::byte* out) {
  const std::size_t out_size = codec_of(to).block_bytes;
  std::optional<std::size_t> misfit;
  with_element_type(from, [&]<class E>(E) {
    std::array<Wide<E>, 256> wide;
    for (std::size_t start = 0; start < count && !misfit; start += wide.size()) {
      const std::size_t length = std::min(wide.size(), count - start);
      for (std::size_t i = 0; i < length; ++i) wide[i] = load_wide<E>(in, start + i);
      misfit = store_wide<Wide<E>>({wide.data(), length}, to, out + start * out_size);
      if (misfit) *misfit += start;
    }
  });
  return misfit;
}

std::string element_text(DType dtype, const std::byte* bytes, std::size_t index) {
  std::string text;
  with_element_type(dtype, [&]<class E>(E) {
    const Wide<E> value = load_wide<E>(bytes, index);
    if constexpr (std::same_as<E, bool>) {
      text = value != 0 ? "true" : "false";
    } else if constexpr (std::integral<E>) {
      text = std::to_string(value);
    } else {
      text = float_text<E>(value);
    }
  });
  return text;
}

}  // namespace bitlathe
