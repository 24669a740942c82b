# For `pip install`. The compiler, libraries and runtimes come from conda-forge, so that the wheel is
# the same whatever the machine has, and runs on older systems than the one that built it.
option(BITLATHE_CONDA_TOOLCHAIN "Let pip builds install their own compiler and libraries" ON)
set(BITLATHE_TOOLCHAIN_FOLDER ${CMAKE_SOURCE_DIR}/build/toolchain CACHE PATH "Where they are kept")
if(BITLATHE_CONDA_TOOLCHAIN)
  set(toolchain ${BITLATHE_TOOLCHAIN_FOLDER})
  execute_process(COMMAND bash ${CMAKE_SOURCE_DIR}/tools/wheel_toolchain.sh ${toolchain}
    COMMAND_ERROR_IS_FATAL ANY)
  set(CMAKE_CXX_COMPILER ${toolchain}/bin/g++ CACHE FILEPATH "")
  # An active conda environment has its own headers in these.
  foreach(variable CMAKE_PREFIX_PATH CPPFLAGS CXXFLAGS LDFLAGS)
    unset(ENV{${variable}})
  endforeach()
  set(ENV{CONDA_PREFIX} ${toolchain})
  list(PREPEND CMAKE_PREFIX_PATH ${toolchain})
endif()
