# tools/setup.sh has pip read this while it compiles llama-cpp-python. It is no part of our own build.
function(bitlathe_shorten_build)
  # The package insists on building these, and all that we run of them is a few chat templates.
  foreach(little_used llama-common cpp-httplib)
    target_compile_options(${little_used} PRIVATE -O0)
  endforeach()
  # These describe graphs and read files; the arithmetic is in ggml, which stays at -O3.
  foreach(graph_builder llama mtmd)
    if(TARGET ${graph_builder})
      target_compile_options(${graph_builder} PRIVATE -O1)
    endif()
  endforeach()
  # ggml tunes only its kernels to the CPU. Its encoders are our benchmarks' rivals, so they get
  # the same.
  if(GGML_NATIVE)
    target_compile_options(ggml-base PRIVATE -march=native)
  endif()
endfunction()

# A portable build compiles ggml's kernels for fourteen kinds of x86 CPU. Each of these runs nearly
# as fast on those of a neighbour, so it is left empty, under a name that ggml does not look for.
function(bitlathe_thin_out_cpu_variants)
  file(TOUCH ${CMAKE_BINARY_DIR}/empty.c)
  foreach(variant sse42 sandybridge ivybridge piledriver cannonlake icelake cooperlake zen4
                  sapphirerapids)
    if(TARGET ggml-cpu-${variant})
      set_target_properties(ggml-cpu-${variant} PROPERTIES
        SOURCES ${CMAKE_BINARY_DIR}/empty.c LINK_LIBRARIES "" OUTPUT_NAME unused-${variant})
    endif()
  endforeach()
endfunction()

# llama.cpp installs neither its licences nor the headers of its Jinja engine.
function(bitlathe_install_more)
  get_target_property(common llama-common SOURCE_DIR)
  install(FILES ${common}/json.h DESTINATION include/llama-common)
  install(DIRECTORY ${common}/jinja DESTINATION include/llama-common FILES_MATCHING PATTERN *.h)
  install(FILES ${common}/../LICENSE ${common}/../licenses/LICENSE-jsonhpp DESTINATION licenses)
  install(FILES ${common}/../vendor/cpp-httplib/LICENSE DESTINATION licenses RENAME LICENSE-httplib)
endfunction()

# The targets exist only once the whole project has been read.
cmake_language(DEFER CALL bitlathe_shorten_build)
cmake_language(DEFER CALL bitlathe_thin_out_cpu_variants)
cmake_language(DEFER CALL bitlathe_install_more)
