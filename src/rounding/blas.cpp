#include "rounding/blas.h"

#include "core/fail.h"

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

/// A size, which Fortran takes by address.
struct Size {
  explicit Size(std::size_t size) : value(static_cast<int>(size)) {}
  operator const int*() const { return &value; }
  int value;
};

}  // namespace

bool is_available() { return true; }

void use_threads(int count) {
  if (MKL_Set_Num_Threads_Local != nullptr) MKL_Set_Num_Threads_Local(count);
  if (openblas_set_num_threads != nullptr) openblas_set_num_threads(count);
}

void add_gram(std::size_t n, std::size_t k, View<const float> a, View<float> c) {
  use_threads(1);
  ssyrk_("U", "N", Size(n), Size(k), &kOne, a.data, Size(a.stride), &kOne, c.data, Size(c.stride),
         1, 1);
}

void add_product(float factor, std::size_t m, std::size_t n, std::size_t k, View<const float> a,
                 View<const float> b, View<float> c) {
  if (m == 0 || n == 0) return;
  use_threads(1);
  sgemm_("N", "T", Size(n), Size(m), Size(k), &factor, b.data, Size(b.stride), a.data,
         Size(a.stride), &kOne, c.data, Size(c.stride), 1, 1);
}

bool invert_cholesky_factor(std::size_t n, float* a) {
  use_threads(1);
  int status = 0;
  spotrf_("U", Size(n), a, Size(n), &status, 1);
  if (status == 0) strtri_("U", "N", Size(n), a, Size(n), &status, 1, 1);
  return status == 0;
}

}  // namespace bitlathe::blas

#else

namespace bitlathe::blas {
namespace {

[[noreturn]] void fail_missing() {
  fail(ErrorCode::Unsupported,
       "this build of bitlathe has no LAPACK, which error feedback needs; install one and build "
       "again, or build with ./dev");
}

}  // namespace

bool is_available() { return false; }
void use_threads(int) {}
void add_gram(std::size_t, std::size_t, View<const float>, View<float>) { fail_missing(); }
void add_product(float, std::size_t, std::size_t, std::size_t, View<const float>, View<const float>,
                 View<float>) {
  fail_missing();
}
bool invert_cholesky_factor(std::size_t, float*) { fail_missing(); }

}  // namespace bitlathe::blas

#endif
