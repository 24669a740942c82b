// Moving bit fields between a tile's codes and a block's bytes. Every target has vectors of 16
// bytes, which are enough for this.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <new>

#include "codecs/blocks/block_format.h"

namespace bitlathe {

template <std::size_t kSize>
using Bytes = std::array<std::uint8_t, kSize>;

/// Sixteen bits, such as those of an f16, with no need of alignment.
class Half {
 public:
  Half() = default;
  Half(std::uint16_t bits) { std::memcpy(bytes_.data(), &bits, 2); }
  operator std::uint16_t() const { return std::bit_cast<std::uint16_t>(bytes_); }

 private:
  Bytes<2> bytes_;
};

/// Bit kBit of each of eight bytes, the first lowest. A multiplication moves them all at once.
template <int kBit>
std::uint8_t gather_bits(const void* bytes) {
  std::uint64_t eight = 0;
  std::memcpy(&eight, bytes, 8);
  return static_cast<std::uint8_t>((eight >> kBit & 0x0101010101010101) * 0x0102040810204080 >> 56);
}

/// Eight bytes of 0 or 1, from eight bits.
constexpr std::uint64_t spread_bits(std::uint64_t bits) {
  return ((bits * 0x0101010101010101 & 0x8040201008040201) + 0x7F7F7F7F7F7F7F7F) >> 7 &
         0x0101010101010101;
}

/// Up to 16 bytes that are worked on together.
template <std::size_t kWanted>
struct Piece {
  static constexpr std::size_t kSize = kWanted < 16 ? kWanted : 16;
  using Vector [[gnu::vector_size(kSize)]] = std::uint8_t;

  static Vector load(const void* from) {
    Vector piece;
    std::memcpy(&piece, from, kSize);
    return piece;
  }
  static void store(Vector piece, void* to) { std::memcpy(to, &piece, kSize); }
};

/// Bits [kShift, kShift + kBits) of many numbers, in the arrangement that GGUF uses throughout:
/// each run of kRun bytes takes kRun numbers into its lowest bits, the next kRun above those, and
/// so on until the bytes are full.
template <int kShift, int kBits, std::size_t kRun>
class BitField {
  using P = Piece<kRun>;
  static constexpr std::size_t kPerByte = 8 / kBits;
  static constexpr std::uint8_t kMask = (1 << kBits) - 1;

 public:
  template <std::size_t kCount>
  static Bytes<kCount / kPerByte> pack(const Bytes<kCount>& numbers) {
    Bytes<kCount / kPerByte> bytes = {};
    for_each_piece<kCount>([&](std::size_t byte, std::size_t number, int position) {
      const auto field = P::load(&numbers[number]) >> kShift & kMask;
      P::store(P::load(&bytes[byte]) | field << position, &bytes[byte]);
    });
    return bytes;
  }

  /// Adds the field to the bits that `numbers` already has.
  template <std::size_t kCount>
  static void unpack(const Bytes<kCount / kPerByte>& bytes, Bytes<kCount>& numbers) {
    for_each_piece<kCount>([&](std::size_t byte, std::size_t number, int position) {
      const auto field = P::load(&bytes[byte]) >> position & kMask;
      P::store(P::load(&numbers[number]) | field << kShift, &numbers[number]);
    });
  }

 private:
  template <std::size_t kCount, class Visit>
  static void for_each_piece(Visit visit) {
#pragma GCC unroll 16
    for (std::size_t number = 0; number < kCount; number += P::kSize) {
      const std::size_t run = number / kRun;
      visit(run / kPerByte * kRun + number % kRun, number,
            static_cast<int>(run % kPerByte) * kBits);
    }
  }
};

template <std::size_t kCount>
void add_to_bytes(const void* from, int bias, void* to) {
  using P = Piece<kCount>;
#pragma GCC unroll 16
  for (std::size_t i = 0; i < kCount; i += P::kSize) {
    P::store(P::load(static_cast<const char*>(from) + i) + static_cast<std::uint8_t>(bias),
             static_cast<char*>(to) + i);
  }
}

/// One block's part of a tile's array, moved up by `bias` to be unsigned.
template <std::size_t kCount, std::size_t kAll>
Bytes<kCount> biased(const std::array<std::int8_t, kAll>& all, std::size_t block, int bias) {
  Bytes<kCount> numbers;
  add_to_bytes<kCount>(&all[block * kCount], bias, numbers.data());
  return numbers;
}

/// The inverse of `biased`.
template <std::size_t kCount, std::size_t kAll>
void store_unbiased(const Bytes<kCount>& numbers, int bias, std::size_t block,
                    std::array<std::int8_t, kAll>& all) {
  add_to_bytes<kCount>(numbers.data(), -bias, &all[block * kCount]);
}

/// A Block is a struct with the stored bytes as its members, `from(tile, index)` and
/// `to(tile, index)`. Its members are bytes, so that it can lie anywhere.
template <class Block>
[[gnu::flatten]] void pack_blocks(const BlockTile& tile, std::size_t blocks, std::byte* out) {
  static_assert(alignof(Block) == 1);
  for (std::size_t index = 0; index < blocks; ++index) {
    new (out + index * sizeof(Block)) Block(Block::from(tile, index));
  }
}

template <class Block>
[[gnu::flatten]] void unpack_blocks(const std::byte* in, std::size_t blocks, BlockTile& tile) {
  for (std::size_t index = 0; index < blocks; ++index) {
    reinterpret_cast<const Block*>(in)[index].to(tile, index);
  }
}

}  // namespace bitlathe
