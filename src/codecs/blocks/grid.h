// Formats that store several magnitudes at once, as the index of a point, and their signs apart.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace bitlathe {

/// Each of a point's values is one of a few magnitudes. Reading their positions in that list as the
/// digits of a number, first value lowest, gives the point's cell. Only some cells are points, and
/// they are indexed in rising order.
class Grid {
 public:
  /// How many points near a cell are tried for values that fall in it.
  static constexpr std::size_t kNeighbours = 12;

  /// Bit c of `members` tells whether cell c is a point.
  Grid(std::size_t dimension_count, std::span<const std::uint8_t> magnitudes,
       std::span<const std::uint64_t> members, bool needs_even_signs);

  /// The index of the point whose magnitudes these signed levels have.
  [[nodiscard]] unsigned index_of(const std::int8_t* levels) const;
  /// Bit i of `signs` makes value i negative.
  void write_levels(unsigned index, unsigned signs, std::int8_t* levels) const;

  const std::size_t dimensions;
  const std::size_t digits;
  /// Whether every eight values must have an even number of negative ones.
  const bool even_signs;
  /// Entry 1 + d is the magnitude of digit d, and entry 0 is 0.
  std::array<std::uint8_t, 16> magnitude_of = {};
  /// For each cell, kNeighbours points, nearest first. A point has 1 + digit in each nibble.
  std::vector<std::int32_t> neighbours;

 private:
  std::vector<std::uint32_t> points_;
  std::vector<std::uint16_t> index_of_cell_;
  std::array<std::uint8_t, 128> digit_of_ = {};
};

/// Built on first use.
const Grid& iq2_s_grid();
const Grid& iq3_xxs_grid();
const Grid& iq3_s_grid();

}  // namespace bitlathe
