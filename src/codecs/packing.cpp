#include "codecs/packing.h"

#include <array>
#include <cstring>
#include <numeric>

#include "core/sizes.h"

namespace bitlathe {
namespace {

/// Eight codes at a time, in one word. Each step closes, or opens, the gap within pairs of fields.
template <int Bits>
struct BitPacker {
  static constexpr std::uint64_t kOne = ((1ULL << Bits) - 1) * 0x0001000100010001;
  static constexpr std::uint64_t kTwo = ((1ULL << 2 * Bits) - 1) * 0x0000000100000001;
  static constexpr std::uint64_t kFour = (1ULL << 4 * Bits) - 1;

  static std::size_t bytes_of(std::size_t count) {
    return round_up(count, 8 / std::gcd(Bits, 8)) * Bits / 8;
  }

  static void pack_word(const std::uint8_t* codes, std::size_t count, std::byte* out) {
    std::uint64_t word = 0;
    std::memcpy(&word, codes, count);
    word = (word & kOne) | (word >> 8 & kOne) << Bits;
    word = (word & kTwo) | (word >> 16 & kTwo) << 2 * Bits;
    word = (word & kFour) | (word >> 32) << 4 * Bits;
    std::memcpy(out, &word, bytes_of(count));
  }

  static void unpack_word(const std::byte* in, std::size_t count, std::uint8_t* codes) {
    std::uint64_t word = 0;
    for (std::size_t i = 0; i < bytes_of(count); ++i) word |= std::uint64_t(in[i]) << 8 * i;
    word = (word & kFour) | (word >> 4 * Bits) << 32;
    word = (word & kTwo) | (word >> 2 * Bits & kTwo) << 16;
    word = (word & kOne) | (word >> Bits & kOne) << 8;
    std::memcpy(codes, &word, count);
  }

  // Nibbles have loops of their own, which the compiler turns into vector code.
  static void pack(const std::uint8_t* __restrict codes, std::size_t count,
                   std::byte* __restrict out) {
    const std::size_t words = count / 8;
    if constexpr (Bits == 4) {
      for (std::size_t i = 0; i < 4 * words; ++i) {
        out[i] = static_cast<std::byte>(codes[2 * i] | codes[2 * i + 1] << 4);
      }
    } else {
      for (std::size_t i = 0; i < words; ++i) pack_word(codes + 8 * i, 8, out + Bits * i);
    }
    if (count % 8 != 0) pack_word(codes + 8 * words, count % 8, out + Bits * words);
  }

  static void unpack(const std::byte* __restrict in, std::size_t count,
                     std::uint8_t* __restrict codes) {
    const std::size_t words = count / 8;
    if constexpr (Bits == 4) {
      for (std::size_t i = 0; i < 4 * words; ++i) {
        codes[2 * i] = static_cast<std::uint8_t>(in[i]) & 0xF;
        codes[2 * i + 1] = static_cast<std::uint8_t>(in[i]) >> 4;
      }
    } else {
      for (std::size_t i = 0; i < words; ++i) unpack_word(in + Bits * i, 8, codes + 8 * i);
    }
    if (count % 8 != 0) unpack_word(in + Bits * words, count % 8, codes + 8 * words);
  }
};

constexpr std::array kPack = {BitPacker<2>::pack, BitPacker<3>::pack, BitPacker<4>::pack,
                              BitPacker<5>::pack, BitPacker<6>::pack, BitPacker<7>::pack};
constexpr std::array kUnpack = {BitPacker<2>::unpack, BitPacker<3>::unpack, BitPacker<4>::unpack,
                                BitPacker<5>::unpack, BitPacker<6>::unpack, BitPacker<7>::unpack};

}  // namespace

void pack_codes(int bits, std::span<const std::uint8_t> codes, std::byte* out) {
  if (bits == 8) {
    std::memcpy(out, codes.data(), codes.size());
  } else {
    kPack[bits - 2](codes.data(), codes.size(), out);
  }
}

void unpack_codes(int bits, const std::byte* in, std::span<std::uint8_t> codes) {
  if (bits == 8) {
    std::memcpy(codes.data(), in, codes.size());
  } else {
    kUnpack[bits - 2](in, codes.size(), codes.data());
  }
}

}  // namespace bitlathe
