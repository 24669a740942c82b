// The standard library's distributions differ between implementations, so these are our own.
#include <fmt/format.h>

#include <array>
#include <cmath>
#include <cstring>
#include <numbers>
#include <ostream>

#include "bitlathe/tensor_data.h"
#include "codecs/codec.h"
#include "core/fail.h"
#include "tensor/elements.h"

namespace bitlathe {
namespace {

using Bits = std::function<std::uint64_t()>;
using Kind = Distribution::Kind;

std::string describe(const Distribution& distribution) {
  if (distribution.kind == Kind::Default) return "Default";
  if (distribution.kind == Kind::Bernoulli) return fmt::format("Bernoulli({})", distribution.first);
  return fmt::format("{}({}, {})", distribution.kind == Kind::Uniform ? "Uniform" : "Normal",
                     distribution.first, distribution.second);
}

void require(bool holds, const Distribution& distribution, std::string_view rule) {
  if (!holds) fail(ErrorCode::InvalidArgument, "{} needs {}", describe(distribution), rule);
}

/// In [0, 1).
double unit_draw(const Bits& bits) { return static_cast<double>(bits() >> 11) * 0x1p-53; }

/// In [0, last].
std::uint64_t integer_draw(const Bits& bits, std::uint64_t last) {
  if (last == 0) return 0;
  for (;;) {
    const std::uint64_t draw = bits() >> std::countl_zero(last);
    if (draw <= last) return draw;
  }
}

template <Element E>
Wide<E> as_element(double bound, const Distribution& distribution) {
  std::array<std::byte, sizeof(E)> element = {};
  const bool fits = !convert_elements(DType::F64, reinterpret_cast<const std::byte*>(&bound), 1,
                                      dtype_of<E>, element.data());
  const Wide<E> value = load_wide<E>(element.data(), 0);
  require(fits && std::isfinite(value), distribution,
          fmt::format("bounds that {} can hold", dtype_name(dtype_of<E>)));
  return value;
}

template <Element E>
void fill_uniform(std::span<E> out, const Distribution& distribution, const Bits& bits) {
  const bool is_default = distribution.kind == Kind::Default;
  const Wide<E> low = is_default ? 0 : as_element<E>(distribution.first, distribution);
  const Wide<E> high = is_default ? 1 : as_element<E>(distribution.second, distribution);
  require(low < high, distribution, "a lower bound below the upper one, as elements");
  for (E& element : out) {
    if constexpr (std::integral<E>) {
      const std::uint64_t whole = std::same_as<E, bool> ? 1 : UINT64_MAX;
      const std::uint64_t last = is_default ? whole : std::uint64_t(high) - std::uint64_t(low) - 1;
      element = static_cast<E>(std::uint64_t(low) + integer_draw(bits, last));
    } else {
      // Rounding to the element type can reach the bound that is left out.
      double value = high;
      while (value < low || value >= high) {
        const double share = unit_draw(bits);
        element = static_cast<E>((1 - share) * low + share * high);
        value = load_wide<E>(reinterpret_cast<const std::byte*>(&element), 0);
      }
    }
  }
}

}  // namespace

TensorData TensorData::from_random_bits(TensorMeta meta, const Distribution& distribution,
                                        const Bits& bits) {
  const auto [kind, first, second] = distribution;
  if (kind == Kind::Default || kind == Kind::Uniform) {
    TensorData data = uninitialized(std::move(meta));
    with_element_type(data.dtype(), [&]<class E>(E) {
      fill_uniform(data.as_mut_slice<E>(), distribution, bits);
    });
    return data;
  }
  TensorData draws = uninitialized(meta.with_dtype(DType::F64));
  if (kind == Kind::Bernoulli) {
    require(first >= 0 && first <= 1, distribution, "a probability from 0 to 1");
    for (double& draw : draws.as_mut_slice<double>()) draw = unit_draw(bits) < first ? 1 : 0;
  } else {
    require(std::isfinite(first) && std::isfinite(second) && second >= 0, distribution,
            "a finite mean, and a finite deviation that is not negative");
    for (double& draw : draws.as_mut_slice<double>()) {
      // Box and Muller's transform.
      const double radius = std::sqrt(-2 * std::log(1 - unit_draw(bits)));
      draw = first + second * radius * std::cos(2 * std::numbers::pi * unit_draw(bits));
    }
  }
  return draws.convert_dtype(meta.dtype());
}

std::ostream& operator<<(std::ostream& out, const Distribution& distribution) {
  return out << describe(distribution);
}

}  // namespace bitlathe
