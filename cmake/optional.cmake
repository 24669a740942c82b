# Each of these is used if it is wanted and found. Without it, the one file that calls it reports
# what is missing when it is needed.
option(BITLATHE_WITH_LAPACK "Round with error feedback, if LAPACK is found" ON)
option(BITLATHE_WITH_LLAMA "Run language models, if llama.cpp is found" ON)

if(BITLATHE_WITH_LAPACK)
  # llama.cpp may bring MKL, and a second BLAS in the process would take over its products.
  find_library(BITLATHE_MKL_LIBRARY mkl_rt)
  if(BITLATHE_MKL_LIBRARY)
    set(LAPACK_LIBRARIES ${BITLATHE_MKL_LIBRARY})
  else()
    find_package(LAPACK QUIET)
  endif()
  if(LAPACK_LIBRARIES)
    target_link_libraries(bitlathe PRIVATE ${LAPACK_LIBRARIES})
    set_source_files_properties(src/calibration/blas.cpp PROPERTIES
      COMPILE_DEFINITIONS BITLATHE_HAVE_LAPACK)
  endif()
endif()

if(BITLATHE_WITH_LLAMA)
  # By path, so that an installed bitlathe does not have to find them again.
  find_path(BITLATHE_LLAMA_HEADERS llama-cpp.h)
  find_library(BITLATHE_LLAMA_LIBRARY llama)
  find_library(BITLATHE_GGML_LIBRARY ggml-base)
  if(BITLATHE_LLAMA_HEADERS AND BITLATHE_LLAMA_LIBRARY AND BITLATHE_GGML_LIBRARY)
    target_link_libraries(bitlathe PRIVATE ${BITLATHE_LLAMA_LIBRARY} ${BITLATHE_GGML_LIBRARY})
    set_source_files_properties(src/runtimes/llama_model.cpp PROPERTIES
      COMPILE_DEFINITIONS BITLATHE_HAVE_LLAMA INCLUDE_DIRECTORIES ${BITLATHE_LLAMA_HEADERS})
    list(APPEND bitlathe_runtimes llama.cpp)
  endif()
endif()
