// What keeps a tile of vectors in registers. Included once for each SIMD target.
#if defined(BITLATHE_COMPUTE_UNROLLED_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef BITLATHE_COMPUTE_UNROLLED_INL_H
#undef BITLATHE_COMPUTE_UNROLLED_INL_H
#else
#define BITLATHE_COMPUTE_UNROLLED_INL_H
#endif

#include <utility>

#include "core/lanes-inl.h"

#undef BITLATHE_INLINE_LAMBDA
#define BITLATHE_INLINE_LAMBDA HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace bitlathe::HWY_NAMESPACE {

template <std::size_t Count, class Visit>
HWY_INLINE void unrolled(Visit visit) {
  if constexpr (Count > 0) {
    unrolled<Count - 1>(visit);
    visit(Count - 1);
  }
}

/// Covers `rows` with calls of `visit<Rows>(first row)`, of `Most` rows each but for the last.
template <std::size_t Most, class Visit>
HWY_INLINE void for_each_row_tile(std::size_t rows, Visit visit, std::size_t row = 0) {
  for (; row + Most <= rows; row += Most) visit.template operator()<Most>(row);
  if constexpr (Most > 1) {
    if (row < rows) for_each_row_tile<Most - 1>(rows, visit, row);
  }
}

}  // namespace bitlathe::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
