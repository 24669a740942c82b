# ./dev has pip read this while it compiles llama-cpp-python. It is no part of our own build.
function(bitlathe_shorten_build)
  # The package insists on building these, and all that we run of them is a few chat templates.
  foreach(little_used llama-common cpp-httplib)
    target_compile_options(${little_used} PRIVATE -O0)
  endforeach()
  # These describe graphs and read files; the arithmetic is in ggml, which stays at -O3.
  foreach(graph_builder llama mtmd)
    target_compile_options(${graph_builder} PRIVATE -O1)
  endforeach()
  # ggml tunes only its kernels to the CPU. Its encoders are our benchmarks' rivals, so they get
  # the same.
  target_compile_options(ggml-base PRIVATE -march=native)
endfunction()

# llama.cpp installs the library that holds its Jinja engine, but not the headers.
function(bitlathe_install_jinja_headers)
  get_target_property(common llama-common SOURCE_DIR)
  install(FILES ${common}/json.h DESTINATION include/llama-common)
  install(DIRECTORY ${common}/jinja DESTINATION include/llama-common FILES_MATCHING PATTERN *.h)
endfunction()

# The targets exist only once the whole project has been read.
cmake_language(DEFER CALL bitlathe_shorten_build)
cmake_language(DEFER CALL bitlathe_install_jinja_headers)
