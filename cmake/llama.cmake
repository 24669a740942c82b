# llama.cpp 1.x, which ./dev installs in the folder `llama` of its environment. An older release
# lies in the environment itself, for its programs, so each header and library is taken by path.
find_library(BITLATHE_LIBLLAMA libllama.so.1 PATH_SUFFIXES llama/lib NO_CACHE)
cmake_path(GET BITLATHE_LIBLLAMA PARENT_PATH llama_libraries)

# bitlathe_link_llama(TARGET LIBRARY...), with libraries named as in "ggml-base".
function(bitlathe_link_llama target)
  target_include_directories(${target} SYSTEM BEFORE PRIVATE ${llama_libraries}/../include)
  foreach(library IN LISTS ARGN)
    target_link_libraries(${target} PRIVATE ${llama_libraries}/lib${library}.so)
  endforeach()
endfunction()
