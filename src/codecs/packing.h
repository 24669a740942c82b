// The stored form of scaled codes: code i takes bits [i * bits, (i + 1) * bits) of its row, lowest
// first. Zero codes fill the row to the next code that ends on a byte.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace bitlathe {

/// For 2 to 8 bits. The codes are a row, or a part that starts at a multiple of 8.
void pack_codes(int bits, std::span<const std::uint8_t> codes, std::byte* out);
void unpack_codes(int bits, const std::byte* in, std::span<std::uint8_t> codes);

}  // namespace bitlathe
