// Formats that store several levels at once, as the index of a point in a codebook.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace bitlathe {

/// Each of a point's values is one of a few levels. Reading their positions in that list as the
/// digits of a number, first value lowest, gives the point's cell. Only some cells are points, and
/// they are indexed in rising order.
class Grid {
 public:
  /// What is stored beside the points of each eight values.
  enum class Signs {
    Free,   ///< A sign for each value.
    Even,   ///< The same, but an even number are negative.
    Shift,  ///< One sign, of a 1 that is added to all eight levels.
  };

  /// How many points are listed as near each cell.
  static constexpr std::size_t kNeighbours = 32;
  /// Keeps the entries of `raised_levels` above zero.
  static constexpr int kRaise = 16;
  /// Added to a point of `neighbours`, it turns a shift of 1 into one of -1.
  static constexpr std::int32_t kShiftDown = 0x33333333;

  /// Where value i's nibble lies in a point of `neighbours`: two values come out with one mask.
  static constexpr int nibble_position(std::size_t i) {
    return static_cast<int>(4 * (i / 2) + 16 * (i % 2));
  }

  /// `levels` are nearly evenly spaced. Bit c of `members` tells whether cell c is a point.
  Grid(std::size_t dimension_count, std::span<const std::int8_t> levels,
       std::span<const std::uint64_t> members, Signs stored_signs);

  static constexpr std::size_t kBlockValues = 256;
  /// For each eight values: bit i tells whether value i is negative, or bit 0 whether the shift is.
  using SignBytes = std::array<std::uint8_t, kBlockValues / 8>;

  /// From a block's levels to the indices of its points, and their signs.
  void split(const std::int8_t* levels, std::uint16_t* indices, SignBytes& sign_bytes) const;
  /// The inverse of `split`.
  void join(const std::uint16_t* indices, const SignBytes& sign_bytes, std::int8_t* levels) const;

  const std::size_t dimensions;
  const std::size_t digits;
  const Signs signs;
  /// The level of digit 0, and about how much each further digit adds, before any shift.
  const float lowest;
  const float spacing;
  /// Entry 1 + d is the level of digit d, plus kRaise, and entry 0 is 0. With a shift, entries 1 to
  /// 3 are shifted up and entries 4 to 6 down.
  std::array<std::uint8_t, 16> raised_levels = {};
  /// For each cell, kNeighbours points, nearest first. A nibble is an index into `raised_levels`.
  std::vector<std::int32_t> neighbours;

 private:
  void list_neighbours(std::span<const std::int8_t> levels, std::span<const std::size_t> cells);

  std::vector<std::array<std::int8_t, 8>> points_;
  std::vector<std::uint16_t> index_of_cell_;
  std::array<std::uint16_t, 8> place_values_ = {};
};

/// Built on first use.
const Grid& iq1_grid();
const Grid& iq2_xxs_grid();
const Grid& iq2_xs_grid();
const Grid& iq2_s_grid();
const Grid& iq3_xxs_grid();
const Grid& iq3_s_grid();

}  // namespace bitlathe
