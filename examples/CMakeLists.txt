# A project of its own, built against an installed bitlathe:
#   cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build/examples
cmake_minimum_required(VERSION 3.25)
project(bitlathe_examples LANGUAGES CXX)

find_package(bitlathe 0.1 REQUIRED)

file(GLOB examples *.cpp)
foreach(source IN LISTS examples)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE bitlathe::bitlathe)
endforeach()
