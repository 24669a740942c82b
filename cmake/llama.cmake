# llama.cpp is reached through a module, libbitlathe-llama.so, which is loaded when a command first
# runs a language model. So the library neither links llama.cpp nor waits for it to be installed.
option(BITLATHE_WITH_LLAMA "Run language models, if llama.cpp is found" ON)

# It must be release 1.x. ./dev installs one in the folder `llama` of its environment, which also
# holds an older release for its programs; so each header and library is taken by path.
find_library(BITLATHE_LIBLLAMA libllama.so.1 PATH_SUFFIXES llama/lib NO_CACHE)
cmake_path(GET BITLATHE_LIBLLAMA PARENT_PATH llama_libraries)

# bitlathe_link_llama(TARGET LIBRARY...), with libraries named as in "ggml-base".
function(bitlathe_link_llama target)
  target_include_directories(${target} SYSTEM BEFORE PRIVATE ${llama_libraries}/../include)
  foreach(library IN LISTS ARGN)
    target_link_libraries(${target} PRIVATE ${llama_libraries}/lib${library}.so)
  endforeach()
endfunction()

if(NOT BITLATHE_WITH_LLAMA OR NOT BITLATHE_LIBLLAMA)
  return()
endif()

# The module refuses any release but this one, which may be "1.0.0-dev (f5e6915)".
function(bitlathe_read_setting package name)
  set(file ${llama_libraries}/cmake/${package}/${package}-config.cmake)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(STRINGS ${file} line REGEX "^set\\(${name} ")
  string(REGEX REPLACE "^set\\(${name} +|[\")]" "" value "${line}")
  set(${name} ${value} PARENT_SCOPE)
endfunction()
bitlathe_read_setting(llama LLAMA_VERSION)
bitlathe_read_setting(ggml GGML_BUILD_COMMIT)

file(GLOB module_sources CONFIGURE_DEPENDS src/runtimes/llama_module/*.cpp)
add_library(bitlathe_llama MODULE src/runtimes/llama_module.cpp ${module_sources})
bitlathe_link_llama(bitlathe_llama llama ggml ggml-base)
# Chat templates are run by llama.cpp's Jinja library. Its headers are installed only on request,
# which llama_build_options.cmake makes.
find_path(BITLATHE_JINJA_HEADERS llama-common/jinja/parser.h
  PATHS ${llama_libraries}/../include NO_DEFAULT_PATH)
if(BITLATHE_JINJA_HEADERS)
  bitlathe_link_llama(bitlathe_llama llama-common)
  target_include_directories(bitlathe_llama SYSTEM PRIVATE ${BITLATHE_JINJA_HEADERS})
  set_source_files_properties(src/runtimes/llama_module/jinja_template.cpp PROPERTIES
    COMPILE_DEFINITIONS BITLATHE_HAS_JINJA)
endif()
target_link_libraries(bitlathe_llama PRIVATE bitlathe bitlathe_internals)
target_compile_definitions(bitlathe_llama PRIVATE
  "BITLATHE_LLAMA_RELEASE=\"${LLAMA_VERSION} (${GGML_BUILD_COMMIT})\"")
# It takes only a few functions from the library, and must not bring ONNX along.
target_link_options(bitlathe_llama PRIVATE LINKER:--as-needed,--exclude-libs,ALL)
set_target_properties(bitlathe_llama PROPERTIES
  OUTPUT_NAME bitlathe-llama LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
  CXX_VISIBILITY_PRESET hidden INSTALL_RPATH ${llama_libraries} INSTALL_RPATH_USE_LINK_PATH ON
  BUILD_WITH_INSTALL_RPATH ON)
list(PREPEND bitlathe_runtimes llama.cpp)

# Whatever links the library finds the module through its run path: our own programs in their
# folder, and those of other projects where the module was built or installed.
set(CMAKE_BUILD_RPATH $ORIGIN)
if(NOT PROJECT_IS_TOP_LEVEL)
  target_link_options(bitlathe INTERFACE $<BUILD_INTERFACE:LINKER:-rpath,${PROJECT_BINARY_DIR}>)
endif()
