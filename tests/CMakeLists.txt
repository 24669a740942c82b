find_package(GTest CONFIG REQUIRED)
find_package(ggml CONFIG REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS cpp/*.cpp)
add_executable(bitlathe_tests ${test_sources})
target_link_libraries(bitlathe_tests PRIVATE
  bitlathe bitlathe_internals GTest::gmock_main GTest::gmock GTest::gtest ggml::ggml-base)
# Assertion macros take far longer to optimise than to run.
target_compile_options(bitlathe_tests PRIVATE -O0)
target_precompile_headers(bitlathe_tests PRIVATE <gmock/gmock.h> <gtest/gtest.h> <random> <filesystem>)
add_test(NAME bitlathe_tests COMMAND bitlathe_tests)

find_package(llama CONFIG REQUIRED)
add_executable(llama_logits llama_logits.cpp)
target_link_libraries(llama_logits PRIVATE llama)

add_executable(tensor_tool tensor_tool.cpp)
target_link_libraries(tensor_tool PRIVATE bitlathe)
target_compile_options(tensor_tool PRIVATE -O0)
