#include "rounding/blas.h"

#include <algorithm>

#include "core/fail.h"
#include "core/parallel.h"
#include "core/sizes.h"

#ifdef BITLATHE_HAVE_LAPACK

// The Fortran interface, which every vendor has. Its matrices are column-major, so it sees each of
// ours transposed. The trailing sizes are the lengths of the character arguments.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
void ssyrk_(const char*, const char*, const int*, const int*, const float*, const float*,
            const int*, const float*, float*, const int*, std::size_t, std::size_t);
void sgemm_(const char*, const char*, const int*, const int*, const int*, const float*,
            const float*, const int*, const float*, const int*, const float*, float*, const int*,
            std::size_t, std::size_t);
void strsm_(const char*, const char*, const char*, const char*, const int*, const int*,
            const float*, const float*, const int*, float*, const int*, std::size_t, std::size_t,
            std::size_t, std::size_t);
void spotrf_(const char*, const int*, float*, const int*, int*, std::size_t);
void strtri_(const char*, const char*, const int*, float*, const int*, int*, std::size_t,
             std::size_t);

[[gnu::weak]] int MKL_Set_Num_Threads_Local(int);
[[gnu::weak]] void openblas_set_num_threads(int);
}
// NOLINTEND(readability-identifier-naming)

namespace bitlathe::blas {
namespace {

constexpr float kOne = 1;
constexpr float kMinusOne = -1;
constexpr float kZero = 0;

/// A size, which Fortran takes by address.
struct Size {
  explicit Size(std::size_t size) : value(static_cast<int>(size)) {}
  operator const int*() const { return &value; }
  int value;
};

void use_one_thread() {
  if (MKL_Set_Num_Threads_Local != nullptr) MKL_Set_Num_Threads_Local(1);
  if (openblas_set_num_threads != nullptr) openblas_set_num_threads(1);
}

/// A square matrix in square tiles, of which those on and below the diagonal are used.
class LowerTiles {
 public:
  static constexpr std::size_t kSide = 512;

  LowerTiles(std::size_t n, float* a, const Context& context)
      : n_(n), a_(a), count_(divide_up(n, kSide)), context_(context) {}

  /// a becomes L, a column of tiles at a time.
  [[nodiscard]] bool factorize() const {
    for (std::size_t k = 0; k < count_; ++k) {
      int status = 0;
      use_one_thread();
      spotrf_("U", side(k), at(k, k), Size(n_), &status, 1);
      if (status != 0) return false;
      for_each({k + 1, count_}, {k, k + 1}, [&](std::size_t i, std::size_t) {
        strsm_("L", "U", "T", "N", side(k), side(i), &kOne, at(k, k), Size(n_), at(i, k), Size(n_),
               1, 1, 1, 1);
      });
      for_each({k + 1, count_}, {k + 1, count_}, [&](std::size_t i, std::size_t j) {
        if (i == j) {
          ssyrk_("U", "T", side(i), side(k), &kMinusOne, at(i, k), Size(n_), &kOne, at(i, i),
                 Size(n_), 1, 1);
        } else if (i > j) {
          sgemm_("T", "N", side(j), side(i), side(k), &kMinusOne, at(j, k), Size(n_), at(i, k),
                 Size(n_), &kOne, at(i, j), Size(n_), 1, 1);
        }
      });
    }
    return true;
  }

  /// L becomes its inverse.
  [[nodiscard]] bool invert() const {
    for (std::size_t k = 0; k < count_; ++k) {
      for_each({k + 1, count_}, {k, k + 1}, [&](std::size_t i, std::size_t) {
        strsm_("L", "U", "N", "N", side(k), side(i), &kMinusOne, at(k, k), Size(n_), at(i, k),
               Size(n_), 1, 1, 1, 1);
      });
      for_each({k + 1, count_}, {0, k}, [&](std::size_t i, std::size_t j) {
        sgemm_("N", "N", side(j), side(i), side(k), &kOne, at(k, j), Size(n_), at(i, k), Size(n_),
               &kOne, at(i, j), Size(n_), 1, 1);
      });
      for_each({k, k + 1}, {0, k}, [&](std::size_t, std::size_t j) {
        strsm_("R", "U", "N", "N", side(j), side(k), &kOne, at(k, k), Size(n_), at(k, j), Size(n_),
               1, 1, 1, 1);
      });
      int status = 0;
      strtri_("U", "N", side(k), at(k, k), Size(n_), &status, 1, 1);
      if (status != 0) return false;
    }
    return true;
  }

 private:
  struct Interval {
    std::size_t begin;
    std::size_t end;
  };

  [[nodiscard]] Size side(std::size_t i) const { return Size(std::min(kSide, n_ - i * kSide)); }
  [[nodiscard]] float* at(std::size_t i, std::size_t j) const { return a_ + (i * n_ + j) * kSide; }

  void for_each(Interval rows, Interval columns,
                const std::function<void(std::size_t, std::size_t)>& work) const {
    const std::size_t width = columns.end - columns.begin;
    parallel_for(context_, (rows.end - rows.begin) * width, 1, [&](std::size_t tile, std::size_t) {
      use_one_thread();
      work(rows.begin + tile / width, columns.begin + tile % width);
    });
  }

  std::size_t n_;
  float* a_;
  std::size_t count_;
  const Context& context_;
};

}  // namespace

bool is_available() { return true; }

void add_gram(std::size_t n, std::size_t k, View<const float> a, View<float> c) {
  use_one_thread();
  ssyrk_("U", "N", Size(n), Size(k), &kOne, a.data, Size(a.stride), &kOne, c.data, Size(c.stride),
         1, 1);
}

void add_product(float factor, std::size_t m, std::size_t n, std::size_t k, View<const float> a,
                 View<const float> b, View<float> c) {
  if (m == 0 || n == 0) return;
  use_one_thread();
  sgemm_("N", "T", Size(n), Size(m), Size(k), &factor, b.data, Size(b.stride), a.data,
         Size(a.stride), &kOne, c.data, Size(c.stride), 1, 1);
}

void multiply_rows(std::size_t m, std::size_t n, std::size_t k, View<const float> a,
                   View<const float> b, View<float> c) {
  use_one_thread();
  sgemm_("T", "N", Size(n), Size(m), Size(k), &kOne, b.data, Size(b.stride), a.data, Size(a.stride),
         &kZero, c.data, Size(c.stride), 1, 1);
}

// NOLINTNEXTLINE(readability-non-const-parameter): the tiles write to it.
bool invert_cholesky_factor(std::size_t n, float* a, const Context& context) {
  const LowerTiles tiles(n, a, context);
  return tiles.factorize() && tiles.invert();
}

}  // namespace bitlathe::blas

#else

namespace bitlathe::blas {
namespace {

[[noreturn]] void fail_missing() {
  fail(ErrorCode::Unsupported,
       "this build of bitlathe has no LAPACK, which error feedback needs; install one and build "
       "again, or build with pip or ./dev");
}

}  // namespace

bool is_available() { return false; }
void add_gram(std::size_t, std::size_t, View<const float>, View<float>) { fail_missing(); }
void add_product(float, std::size_t, std::size_t, std::size_t, View<const float>, View<const float>,
                 View<float>) {
  fail_missing();
}
void multiply_rows(std::size_t, std::size_t, std::size_t, View<const float>, View<const float>,
                   View<float>) {
  fail_missing();
}
bool invert_cholesky_factor(std::size_t, float*, const Context&) { fail_missing(); }

}  // namespace bitlathe::blas

#endif
