# ASan and UBSan for all that follows, and the coverage that steers libFuzzer. It needs Clang.
set(sanitizers -fsanitize=address,undefined,float-cast-overflow)
add_compile_options(-O1 -gline-tables-only ${sanitizers} -fno-sanitize-recover=all
  -fsanitize=fuzzer-no-link -fsanitize-coverage-allowlist=${PROJECT_SOURCE_DIR}/tests/fuzz/coverage.txt)
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_link_options(${sanitizers})
# One SIMD target, because the kernels' text is the same on all and each takes minutes to compile.
add_compile_definitions(HWY_COMPILE_ONLY_STATIC HWY_IS_DEBUG_BUILD=0)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_compile_options(-march=haswell -maes)
endif()
