cmake_minimum_required(VERSION 3.25)
if(SKBUILD)
  include(cmake/wheel_toolchain.cmake)
endif()
project(bitlathe VERSION 0.1.0 LANGUAGES CXX)

option(BITLATHE_BUILD_TESTS "Build the tests and benchmarks, which need llama.cpp as an oracle" OFF)
option(BITLATHE_BUILD_PYTHON "Build the Python package, which needs nanobind" OFF)
set(BITLATHE_SANITIZE OFF CACHE STRING "ON for ASan, UBSan and the fuzzer, or `threads` for TSan")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

include(cmake/dependencies.cmake)
if(BITLATHE_SANITIZE)
  include(cmake/sanitize.cmake)
endif()

# What the library, its fronts and its tests are all compiled with.
add_library(bitlathe_internals INTERFACE)
target_include_directories(bitlathe_internals INTERFACE src)
target_link_libraries(bitlathe_internals INTERFACE fmt::fmt hwy::hwy nlohmann_json::nlohmann_json)
# Without contraction, float results do not depend on whether the target has fused multiply-add.
target_compile_options(bitlathe_internals INTERFACE
  -Wall -Wextra -Wshadow -ffp-contract=off -fno-math-errno -fno-semantic-interposition)
# GCC sees this fault where there is none, in std::variant.
target_compile_options(bitlathe_internals INTERFACE $<$<CXX_COMPILER_ID:GNU>:-Wno-free-nonheap-object>)
# Clang objects to a Highway namespace that holds no function.
target_compile_options(bitlathe_internals INTERFACE $<$<CXX_COMPILER_ID:Clang>:-Wno-pragma-clang-attribute>)
# Left out: targets that add nothing to a neighbour for our kernels, the one-lane target, and those
# whose vectors have no size at compile time. src/core/simd.h lists what remains.
target_compile_definitions(bitlathe_internals INTERFACE
  "HWY_DISABLED_TARGETS=(HWY_SCALAR|HWY_SSSE3|HWY_SSE4|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_AVX10_2|HWY_ALL_SVE|HWY_RVV)")

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER library_sources EXCLUDE REGEX "/src/[a-z]+/onnx(/|_session)")  # see optional.cmake
list(FILTER library_sources EXCLUDE REGEX "/src/runtimes/llama_module")  # see llama.cmake
add_library(bitlathe STATIC ${library_sources})
add_library(bitlathe::bitlathe ALIAS bitlathe)
target_compile_features(bitlathe PUBLIC cxx_std_20)
target_include_directories(bitlathe PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(bitlathe PRIVATE $<BUILD_INTERFACE:bitlathe_internals> fmt::fmt hwy::hwy TBB::tbb ZLIB::ZLIB
  ${CMAKE_DL_LIBS})
include(cmake/families.cmake)
include(cmake/optional.cmake)
include(cmake/llama.cmake)
include(cmake/build_speed.cmake)
list(JOIN bitlathe_runtimes ", " runtimes)
set_source_files_properties(src/core/version.cpp PROPERTIES
  COMPILE_DEFINITIONS "BITLATHE_VERSION=\"${PROJECT_VERSION}\";BITLATHE_RUNTIMES=\"${runtimes}\"")
# The Hub's downloader, for when it is not on the PATH at run time.
find_program(BITLATHE_HF_PROGRAM hf)
set_source_files_properties(src/files/hub/hub.cpp PROPERTIES
  COMPILE_DEFINITIONS BITLATHE_HF_PROGRAM="${BITLATHE_HF_PROGRAM}")

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cpp)
add_executable(bitlathe_cli ${cli_sources})
set_target_properties(bitlathe_cli PROPERTIES OUTPUT_NAME bitlathe)
target_link_libraries(bitlathe_cli PRIVATE bitlathe bitlathe_internals CLI11::CLI11)
# Parsing arguments needs no speed, and CLI11 is slow to optimise.
target_compile_options(bitlathe_cli PRIVATE -O1)
if(TARGET bitlathe_llama)
  add_dependencies(bitlathe_cli bitlathe_llama)
endif()

include(cmake/install.cmake)

if(BITLATHE_BUILD_PYTHON)
  add_subdirectory(python)
endif()

if(BITLATHE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  if(BITLATHE_LIBLLAMA AND NOT CMAKE_CROSSCOMPILING)
    add_subdirectory(bench)
  endif()
endif()
