// Arithmetic on sizes that come from callers and files, and so may overflow.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

namespace bitlathe {

static_assert(sizeof(std::size_t) == 8 && std::endian::native == std::endian::little,
              "bitlathe needs a 64-bit little-endian target");

constexpr std::optional<std::size_t> checked_add(std::size_t a, std::size_t b) {
  std::size_t sum = 0;
  return __builtin_add_overflow(a, b, &sum) ? std::nullopt : std::optional(sum);
}

constexpr std::optional<std::size_t> checked_multiply(std::size_t a, std::size_t b) {
  std::size_t product = 0;
  return __builtin_mul_overflow(a, b, &product) ? std::nullopt : std::optional(product);
}

constexpr std::size_t saturating_multiply(std::size_t a, std::size_t b) {
  return checked_multiply(a, b).value_or(SIZE_MAX);
}

constexpr std::size_t saturating_product(std::span<const std::size_t> sizes) {
  std::size_t product = 1;
  for (const std::size_t size : sizes) product = saturating_multiply(product, size);
  return product;
}

constexpr std::size_t divide_up(std::size_t a, std::size_t b) { return a / b + (a % b != 0); }

constexpr std::size_t round_up(std::size_t a, std::size_t multiple) {
  return divide_up(a, multiple) * multiple;
}

}  // namespace bitlathe
