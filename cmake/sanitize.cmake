# Sanitizers for all that follows. They need Clang.
if(BITLATHE_SANITIZE STREQUAL threads)
  set(sanitizers -fsanitize=thread)
  include_directories(BEFORE tests/plain_threads)
else()
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow)
  # The coverage that steers libFuzzer.
  add_compile_options(-fsanitize=fuzzer-no-link
    -fsanitize-coverage-allowlist=${PROJECT_SOURCE_DIR}/tests/fuzz/coverage.txt)
endif()
add_compile_options(-O1 -gline-tables-only ${sanitizers} -fno-sanitize-recover=all)
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_link_options(${sanitizers})
if(DEFINED ENV{CONDA_PREFIX})
  # Unlike conda's GCC, its Clang gives programs no run path to the environment.
  add_link_options(LINKER:-rpath,$ENV{CONDA_PREFIX}/lib LINKER:-rpath-link,$ENV{CONDA_PREFIX}/lib)
endif()
# One SIMD target, because the kernels' text is the same on all and each takes minutes to compile.
add_compile_definitions(HWY_COMPILE_ONLY_STATIC HWY_IS_DEBUG_BUILD=0)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_compile_options(-march=haswell -maes)
endif()
