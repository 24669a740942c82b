find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# From Python 3.12 on, one module serves every release.
nanobind_add_module(bitlathe_python STABLE_ABI NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE
  src/module.cpp src/tensors.cpp src/commands.cpp)
# The module takes the stand-in for ONNX. Python's `onnx` package registers the same protobuf
# messages as the C++ library, and a process that loads both aborts. See _program.py.
target_sources(bitlathe_python PRIVATE ${PROJECT_SOURCE_DIR}/src/commands/onnx_absent.cpp)
target_link_options(bitlathe_python PRIVATE LINKER:--as-needed)
target_link_libraries(bitlathe_python PRIVATE bitlathe bitlathe_internals)
# The bindings do no work of their own, and are slow to optimise.
target_compile_options(bitlathe_python PRIVATE -Wall -Wextra -Wshadow -O1)

# Links to the sources and the command make this build folder an importable package.
set(package ${CMAKE_CURRENT_BINARY_DIR}/bitlathe)
set_target_properties(bitlathe_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB files CONFIGURE_DEPENDS bitlathe/*.py bitlathe/*.pyi bitlathe/py.typed bitlathe/nn)
if(TARGET bitlathe_llama)
  add_dependencies(bitlathe_python bitlathe_llama)
  list(APPEND files ${PROJECT_BINARY_DIR}/libbitlathe-llama.so)
endif()
foreach(file IN LISTS files ITEMS ${PROJECT_BINARY_DIR}/bitlathe)
  cmake_path(GET file FILENAME name)
  file(CREATE_LINK ${file} ${package}/${name} SYMBOLIC)
endforeach()
set(launcher ${CMAKE_CURRENT_SOURCE_DIR}/_bitlathe_command.py)
file(CREATE_LINK ${launcher} ${CMAKE_CURRENT_BINARY_DIR}/_bitlathe_command.py SYMBOLIC)

add_custom_target(python_stubs
  COMMAND ${Python_EXECUTABLE} -m nanobind.stubgen -q -m bitlathe._core
          -o ${CMAKE_CURRENT_SOURCE_DIR}/bitlathe/_core.pyi
  DEPENDS bitlathe_python)

if(SKBUILD)
  install(FILES ${launcher} DESTINATION . COMPONENT python)
  include(${PROJECT_SOURCE_DIR}/cmake/wheel_contents.cmake)
endif()
