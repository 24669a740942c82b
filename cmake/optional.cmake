# Each of these is used if it is wanted and found. Without it, the one file that calls it reports
# what is missing when it is needed.
option(BITLATHE_WITH_LAPACK "Round with error feedback, if LAPACK is found" ON)
option(BITLATHE_WITH_ONNX "Quantize ONNX models, if ONNX and ONNX Runtime are found" ON)

# These two files have stand-ins for what is missing, so each is compiled on its own. The Python
# module replaces the first with its own copy.
set_source_files_properties(src/commands/onnx_absent.cpp src/rounding/blas.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

if(BITLATHE_WITH_LAPACK)
  # FindLAPACK would prefer MKL, which conda-forge's llama.cpp may bring. That is slower on AMD CPUs.
  find_library(BITLATHE_OPENBLAS_LIBRARY openblas)
  if(BITLATHE_OPENBLAS_LIBRARY)
    set(LAPACK_LIBRARIES ${BITLATHE_OPENBLAS_LIBRARY})
  else()
    find_package(LAPACK QUIET)
  endif()
  if(LAPACK_LIBRARIES)
    target_link_libraries(bitlathe PRIVATE ${LAPACK_LIBRARIES})
    set_source_files_properties(src/rounding/blas.cpp PROPERTIES
      COMPILE_DEFINITIONS BITLATHE_HAVE_LAPACK)
  endif()
endif()

if(BITLATHE_WITH_ONNX)
  find_path(BITLATHE_ORT_HEADERS onnxruntime_c_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session)
  find_library(BITLATHE_ORT_LIBRARY onnxruntime)
  find_package(Protobuf CONFIG QUIET)
  if(Protobuf_FOUND)
    find_package(ONNX CONFIG QUIET)
  endif()
  if(BITLATHE_ORT_HEADERS AND BITLATHE_ORT_LIBRARY AND ONNX_FOUND)
    file(GLOB_RECURSE onnx_sources CONFIGURE_DEPENDS src/*.cpp)
    list(FILTER onnx_sources INCLUDE REGEX "/src/[a-z]+/onnx/")
    target_sources(bitlathe PRIVATE ${onnx_sources} src/runtimes/onnx_session.cpp)
    # By path, so that an installed bitlathe does not have to find them again, and only the files
    # which include these headers get their definitions.
    target_link_libraries(bitlathe PRIVATE ${BITLATHE_ORT_LIBRARY})
    foreach(library ONNX::onnx ONNX::onnx_proto protobuf::libprotobuf
                    absl::log_internal_check_op absl::log_internal_message absl::log_internal_nullguard)
      get_target_property(location ${library} LOCATION)
      target_link_libraries(bitlathe PRIVATE ${location})
    endforeach()
    set_source_files_properties(src/models/onnx/proto_limits.cpp src/models/onnx/read_model.cpp
      src/models/onnx/proto_repairs.cpp src/models/onnx/write_model.cpp PROPERTIES
      COMPILE_DEFINITIONS "$<TARGET_PROPERTY:ONNX::onnx,INTERFACE_COMPILE_DEFINITIONS>"
      INCLUDE_DIRECTORIES "$<TARGET_PROPERTY:ONNX::onnx,INTERFACE_INCLUDE_DIRECTORIES>"
      # Under ThreadSanitizer, protobuf's headers lay messages out otherwise than its library does.
      COMPILE_OPTIONS "-O1;$<$<STREQUAL:${BITLATHE_SANITIZE},threads>:-fno-sanitize=thread>")
    set_source_files_properties(src/runtimes/onnx_session.cpp PROPERTIES
      INCLUDE_DIRECTORIES ${BITLATHE_ORT_HEADERS})
    set_source_files_properties(src/commands/onnx_absent.cpp PROPERTIES
      COMPILE_DEFINITIONS BITLATHE_HAVE_ONNX)
    list(APPEND bitlathe_runtimes "ONNX Runtime")
  endif()
endif()
