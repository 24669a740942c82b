# For `pip install`. Distributions still ship a Highway that is too old, so where none is installed
# but a conda installer is, the compiler and libraries come from conda-forge, into the build folder.
option(BITLATHE_CONDA_TOOLCHAIN "Let pip builds take what is missing from conda-forge" ON)
# This header came with Highway 1.3.
find_file(recent_highway hwy/auto_tune.h PATHS $ENV{CONDA_PREFIX}/include /usr/local/include /usr/include)
find_program(installer NAMES micromamba mamba conda)
if(BITLATHE_CONDA_TOOLCHAIN AND installer AND NOT recent_highway)
  set(toolchain ${CMAKE_BINARY_DIR}/toolchain)
  message(STATUS "Taking the compiler and libraries from conda-forge with ${installer}")
  if(NOT EXISTS ${toolchain}/bin/g++)
    execute_process(COMMAND ${installer} create --yes --quiet --prefix ${toolchain}
      --override-channels --channel conda-forge
      cxx-compiler binutils "libhwy>=1.3" tbb-devel cli11 nlohmann_json fmt zlib
      COMMAND_ERROR_IS_FATAL ANY)
  endif()
  set(CMAKE_CXX_COMPILER ${toolchain}/bin/g++ CACHE FILEPATH "")
  list(PREPEND CMAKE_PREFIX_PATH ${toolchain})
endif()
