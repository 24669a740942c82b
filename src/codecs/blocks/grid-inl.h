// Looking up a Grid's points, a different one in each 32-bit lane. Included once for each SIMD
// target.
#if defined(BITLATHE_CODECS_BLOCKS_GRID_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BITLATHE_CODECS_BLOCKS_GRID_INL_H
#undef BITLATHE_CODECS_BLOCKS_GRID_INL_H
#else
#define BITLATHE_CODECS_BLOCKS_GRID_INL_H
#endif

#include "codecs/blocks/grid.h"
#include "codecs/blocks/group_batch-inl.h"

HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {

/// The shifts to try for one point, each 1 or -1; or just 0, in a grid that has none.
using Shifts = std::span<const int>;

/// Each item is one way to round a whole group.
inline std::span<const Shifts> shift_choices(const BlockFormat& format) {
  static constexpr int kShifts[] = {0, 1, -1};
  static constexpr Shifts kNone[] = {{kShifts, 1}};
  static constexpr Shifts kForEachPoint[] = {{kShifts + 1, 2}};
  static constexpr Shifts kForTheGroup[] = {{kShifts + 1, 1}, {kShifts + 2, 1}};
  if (format.shift_values == 0) return kNone;
  if (format.shift_values == format.group_values) return kForTheGroup;
  return kForEachPoint;
}

class GridPoints {
 public:
  explicit GridPoints(const Grid& grid)
      : grid_(grid), table_(hn::LoadDup128(DB(), grid.raised_levels.data())) {}

  /// The levels of values 2 * pair and 2 * pair + 1.
  [[nodiscard]] HWY_INLINE VS level_pair(VI point, std::size_t pair) const {
    return hn::Sub(hn::BitCast(DS(), raised(point, 2 * pair, 0x000F000F)),
                   hn::Set(DS(), Grid::kRaise));
  }

  [[nodiscard]] HWY_INLINE VF level(VI point, std::size_t i) const {
    return hn::ConvertTo(DF(), hn::Sub(raised(point, i, 15), hn::Set(DI(), Grid::kRaise)));
  }

  /// Visits the `count` points nearest to each lane's cell; `count` is a multiple of 4.
  template <class Visit>
  HWY_INLINE void for_each_near(VI cell, int shift, std::size_t count, Visit visit) const {
    HWY_ALIGN std::int32_t cells[kLanes];
    hn::Store(cell, DI(), cells);
    GroupStarts lists;
    for (std::size_t lane = 0; lane < kLanes; ++lane)
      lists[lane] =
          reinterpret_cast<const float*>(&grid_.neighbours[cells[lane] * Grid::kNeighbours]);
    const VI moved = hn::Set(DI(), shift < 0 ? Grid::kShiftDown : 0);
    // Loading four from each list, and transposing them, is several times faster than gathering.
    for (std::size_t first = 0; first < count; first += 4) {
      VF points[4];
      transpose_groups(lists, points, first);
      HWY_UNROLL(1)
      for (const VF point : points) visit(hn::Add(hn::BitCast(DI(), point), moved));
    }
  }

 private:
  [[nodiscard]] HWY_INLINE VI raised(VI point, std::size_t i, std::int32_t mask) const {
    const VI nibbles =
        hn::And(hn::ShiftRightSame(point, Grid::nibble_position(i)), hn::Set(DI(), mask));
    return hn::TableLookupBytes(table_, nibbles);
  }

  const Grid& grid_;
  VB table_;
};

}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
