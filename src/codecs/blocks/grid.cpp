#include "codecs/blocks/grid.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "codecs/blocks/bit_fields.h"

namespace bitlathe {

Grid::Grid(std::size_t dimension_count, std::span<const std::int8_t> levels,
           std::span<const std::uint64_t> members, Signs stored_signs)
    : dimensions(dimension_count),
      digits(levels.size()),
      signs(stored_signs),
      lowest(levels.front()),
      spacing(static_cast<float>(levels.back() - levels.front()) / static_cast<float>(digits - 1)) {
  const bool shifts = signs == Signs::Shift;
  for (std::size_t digit = 0; digit < digits; ++digit) {
    const int raised = levels[digit] + kRaise;
    raised_levels[1 + digit] = static_cast<std::uint8_t>(raised + int{shifts});
    if (shifts) raised_levels[1 + digits + digit] = static_cast<std::uint8_t>(raised - 1);
  }

  std::size_t cell_count = 1;
  for (std::size_t i = 0; i < dimensions; ++i, cell_count *= digits)
    place_values_[i] = static_cast<std::uint16_t>(cell_count);
  std::vector<std::size_t> cells;
  for (std::size_t cell = 0; cell < cell_count; ++cell) {
    index_of_cell_.push_back(static_cast<std::uint16_t>(cells.size()));
    if ((members[cell / 64] >> cell % 64 & 1) == 0) continue;
    cells.push_back(cell);
    auto& point = points_.emplace_back();
    for (std::size_t i = 0; i < dimensions; ++i)
      point[i] = levels[cell / place_values_[i] % digits];
  }
  list_neighbours(levels, cells);
}

void Grid::list_neighbours(std::span<const std::int8_t> levels,
                           std::span<const std::size_t> cells) {
  const std::size_t count = cells.size();
  std::vector<std::int32_t> nibbles(count);
  for (std::size_t point = 0; point < count; ++point) {
    for (std::size_t i = 0; i < dimensions; ++i) {
      nibbles[point] |= static_cast<std::int32_t>(1 + cells[point] / place_values_[i] % digits)
                        << nibble_position(i);
    }
  }

  // A rank is a squared distance above a point's index. It is the sum of a part for the low half of
  // the cell's digits and a part for the high half, and there are few of those.
  constexpr int kIndexBits = 11;
  const std::size_t half = dimensions / 2;
  const std::size_t halves = place_values_[half];
  const auto parts_from = [&](std::size_t first) {
    std::vector<std::int32_t> parts(halves * count);
    for (std::size_t cell = 0; cell < halves; ++cell) {
      for (std::size_t i = 0; i < half; ++i) {
        const std::int8_t centre = levels[cell / place_values_[i] % digits];
        for (std::size_t point = 0; point < count; ++point) {
          const int miss = centre - points_[point][first + i];
          parts[cell * count + point] += miss * miss << kIndexBits;
        }
      }
    }
    return parts;
  };
  const std::vector<std::int32_t> low = parts_from(0);
  const std::vector<std::int32_t> high = parts_from(half);

  std::vector<std::int32_t> ranks(count);
  for (std::size_t cell = 0; cell < halves * halves; ++cell) {
    const std::int32_t* a = &low[cell % halves * count];
    const std::int32_t* b = &high[cell / halves * count];
    // The least ranks of kNeighbours separate sets of points bound those that can be listed.
    std::array<std::int32_t, kNeighbours> least;
    least.fill(INT32_MAX);
    for (std::size_t first = 0; first < count; first += kNeighbours) {
      for (std::size_t i = 0; i < kNeighbours; ++i)
        least[i] = std::min(least[i], a[first + i] + b[first + i]);
    }
    const std::int32_t bound = std::ranges::max(least);
    auto end = ranks.begin();
    for (std::size_t point = 0; point < count; ++point) {
      *end = a[point] + b[point] + static_cast<std::int32_t>(point);
      end += a[point] + b[point] <= bound;
    }
    std::partial_sort(ranks.begin(), ranks.begin() + kNeighbours, end);
    for (const std::int32_t rank : std::span(ranks).first(kNeighbours))
      neighbours.push_back(nibbles[rank % (1 << kIndexBits)]);
  }
}

void Grid::split(const std::int8_t* levels, std::uint16_t* indices, SignBytes& sign_bytes) const {
  const bool shifts = signs == Signs::Shift;
  // Shifted levels are 1 above or below a multiple of 8.
  for (std::size_t i = 0; i < sign_bytes.size(); ++i)
    sign_bytes[i] = shifts ? gather_bits<1>(levels + 8 * i) & 1 : gather_bits<7>(levels + 8 * i);

  // These loops are narrow and plain, so that compilers turn them into vector code.
  const auto slope = static_cast<std::int16_t>(std::lrint(256 / spacing));
  const auto start = static_cast<std::int16_t>(128 - static_cast<int>(lowest) * slope);
  const std::int16_t mirror = shifts ? 1 : -1;
  Bytes<kBlockValues> singles;
  for (std::size_t i = 0; i < singles.size(); ++i) {
    const auto level =
        std::max<std::int16_t>(levels[i], static_cast<std::int16_t>(mirror * levels[i]));
    singles[i] = static_cast<std::uint8_t>(static_cast<std::uint16_t>(level * slope + start) >> 8);
  }
  auto twos = std::bit_cast<std::array<std::uint16_t, kBlockValues / 2>>(singles);
  const std::uint16_t base = place_values_[1];
  for (std::uint16_t& two : twos) two = static_cast<std::uint16_t>((two & 255) + (two >> 8) * base);
  std::array<std::uint16_t, kBlockValues / 4> fours;
  const std::uint16_t square = place_values_[2];
  for (std::size_t i = 0; i < fours.size(); ++i)
    fours[i] = static_cast<std::uint16_t>(twos[2 * i] + twos[2 * i + 1] * square);

  if (dimensions == 4) {
    for (std::size_t i = 0; i < fours.size(); ++i) indices[i] = index_of_cell_[fours[i]];
    return;
  }
  const std::size_t fourth_power = place_values_[4];
  for (std::size_t i = 0; i < fours.size() / 2; ++i)
    indices[i] = index_of_cell_[fours[2 * i] + fours[2 * i + 1] * fourth_power];
}

void Grid::join(const std::uint16_t* indices, const SignBytes& sign_bytes,
                std::int8_t* levels) const {
  std::array<std::int8_t, kBlockValues> plain;
  if (dimensions == 4) {
    for (std::size_t i = 0; i < kBlockValues / 4; ++i)
      std::memcpy(&plain[4 * i], &points_[indices[i]], 4);
  } else {
    for (std::size_t i = 0; i < kBlockValues / 8; ++i)
      std::memcpy(&plain[8 * i], &points_[indices[i]], 8);
  }
  const bool shifts = signs == Signs::Shift;
  std::array<std::uint64_t, kBlockValues / 8> eights;
  for (std::size_t i = 0; i < eights.size(); ++i)
    eights[i] = shifts ? sign_bytes[i] * 0x0101010101010101U : spread_bits(sign_bytes[i]);
  const auto negative = std::bit_cast<Bytes<kBlockValues>>(eights);
  for (std::size_t i = 0; i < kBlockValues; ++i) {
    levels[i] = static_cast<std::int8_t>(shifts ? plain[i] + 1 - 2 * negative[i]
                                                : (plain[i] ^ -negative[i]) + negative[i]);
  }
}

}  // namespace bitlathe
