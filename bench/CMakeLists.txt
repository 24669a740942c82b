find_package(benchmark CONFIG REQUIRED)

# Each NAME.cpp here is the program bench_NAME, which a Python module beside it drives.
add_custom_target(benchmarks)
file(GLOB programs CONFIGURE_DEPENDS *.cpp)
foreach(source IN LISTS programs)
  cmake_path(GET source STEM name)
  add_executable(bench_${name} EXCLUDE_FROM_ALL ${source})
  target_link_libraries(bench_${name} PRIVATE bitlathe bitlathe_internals benchmark::benchmark)
  bitlathe_link_llama(bench_${name} ggml-base)
  add_dependencies(benchmarks bench_${name})
endforeach()
bitlathe_link_llama(bench_products ggml-cpu)
