// The BLAS and LAPACK routines that error feedback needs, on row-major floats. Each runs on the
// calling thread alone: the callers share out the work.
#pragma once

#include <cstddef>

#include "bitlathe/context.h"

namespace bitlathe::blas {

template <class T>
struct View {
  T* data;
  /// Elements from one row to the next.
  std::size_t stride;
};

/// False in a build without LAPACK, where the routines below fail.
bool is_available();

/// The lower triangle of c [n, n] += a' a, for a [k, n].
void add_gram(std::size_t n, std::size_t k, View<const float> a, View<float> c);

/// c [m, n] += factor a' b, for a [k, m] and b [k, n].
void add_product(float factor, std::size_t m, std::size_t n, std::size_t k, View<const float> a,
                 View<const float> b, View<float> c);

/// c [m, n] = a b', for a [m, k] and b [n, k].
void multiply_rows(std::size_t m, std::size_t n, std::size_t k, View<const float> a,
                   View<const float> b, View<float> c);

/// Replaces the lower triangle of a [n, n] by the inverse of L, where a = L L'. False, and `a`
/// spoilt, if it is not positive definite. It alone uses the context's threads, in tiles that do
/// not depend on their number.
bool invert_cholesky_factor(std::size_t n, float* a, const Context& context);

}  // namespace bitlathe::blas
