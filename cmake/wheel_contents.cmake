# What a wheel holds beside the Python files: our binaries, the runtimes, and their licences.
find_program(BITLATHE_PATCHELF patchelf REQUIRED)
set(binaries $<TARGET_FILE:bitlathe_python> $<TARGET_FILE:bitlathe_cli>)
if(TARGET bitlathe_llama)
  # A portable llama.cpp loads these when it starts. Any other links them.
  file(GLOB backends ${llama_libraries}/libggml-*.so)
  if(EXISTS ${llama_libraries}/libggml-cpu.so)
    set(backends)
  endif()
  list(FILTER backends EXCLUDE REGEX "libggml-base")
  list(APPEND binaries $<TARGET_FILE:bitlathe_llama> ${backends})
  install(DIRECTORY ${llama_libraries}/../licenses/ DESTINATION bitlathe/licenses/llama.cpp
    OPTIONAL COMPONENT python)
endif()

file(GLOB_RECURSE nanobind_licence ${nanobind_ROOT}/../../nanobind-*.dist-info/LICENSE)
install(FILES ${nanobind_licence} DESTINATION bitlathe/licenses/nanobind COMPONENT python)

install(CODE "
  set(binaries [[${binaries}]])
  set(ENV{CONDA_PREFIX} [[$ENV{CONDA_PREFIX}]])
  execute_process(COMMAND [[${Python_EXECUTABLE}]] [[${PROJECT_SOURCE_DIR}/tools/bundle.py]]
    --into \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/bitlathe\" --strip [[${CMAKE_STRIP}]]
    --patchelf [[${BITLATHE_PATCHELF}]] \${binaries} COMMAND_ERROR_IS_FATAL ANY)" COMPONENT python)
