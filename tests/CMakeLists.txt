if(BITLATHE_SANITIZE AND NOT BITLATHE_SANITIZE STREQUAL threads)
  add_executable(bitlathe_fuzzer fuzz/fuzzer.cpp)
  target_link_libraries(bitlathe_fuzzer PRIVATE bitlathe bitlathe_internals)
  target_link_options(bitlathe_fuzzer PRIVATE -fsanitize=fuzzer)
endif()

if(NOT BITLATHE_LIBLLAMA AND NOT CMAKE_CROSSCOMPILING)
  message(STATUS "The tests are left out until llama.cpp, their oracle, is installed")
  return()
endif()
find_package(GTest CONFIG REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS cpp/*.cpp)
if(CMAKE_CROSSCOMPILING)
  # These need libggml. tests/same_bytes.py holds their kernels to the host's instead.
  list(FILTER test_sources EXCLUDE REGEX "/(blocks|error_feedback|floats|grid)_test")
endif()
add_executable(bitlathe_tests ${test_sources})
target_link_libraries(bitlathe_tests PRIVATE
  bitlathe bitlathe_internals GTest::gmock_main GTest::gmock GTest::gtest)
# Assertion macros take far longer to optimise than to run.
target_compile_options(bitlathe_tests PRIVATE -O0)
set_target_properties(bitlathe_tests PROPERTIES UNITY_BUILD ON)
add_test(NAME bitlathe_tests COMMAND bitlathe_tests)
if(CMAKE_CROSSCOMPILING)
  return()
endif()

bitlathe_link_llama(bitlathe_tests ggml-base)

add_executable(llama_oracle llama_oracle.cpp)
bitlathe_link_llama(llama_oracle llama mtmd ggml ggml-base ggml-rpc)
target_compile_options(llama_oracle PRIVATE -O1)

add_library(faults MODULE faults.cpp)

add_executable(tensor_tool tensor_tool.cpp)
target_link_libraries(tensor_tool PRIVATE bitlathe)
target_compile_options(tensor_tool PRIVATE -O0)
