# Installed packages come first; a small library that is missing is fetched at a pinned release.
include(FetchContent)

macro(bitlathe_require package version repository tag)
  FetchContent_Declare(${package}
    GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag} GIT_SHALLOW ON SYSTEM
    FIND_PACKAGE_ARGS ${version} CONFIG)
  FetchContent_MakeAvailable(${package})
endmacro()

set(HWY_ENABLE_CONTRIB OFF CACHE BOOL "")
set(HWY_ENABLE_EXAMPLES OFF CACHE BOOL "")
set(HWY_ENABLE_TESTS OFF CACHE BOOL "")
bitlathe_require(hwy 1.3 google/highway 1.3.0)
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()
set(FMT_INSTALL ON CACHE BOOL "")
bitlathe_require(fmt 10 fmtlib/fmt 11.2.0)
bitlathe_require(nlohmann_json 3.11 nlohmann/json v3.12.0)
bitlathe_require(CLI11 2.4 CLIUtils/CLI11 v2.5.0)

find_package(TBB CONFIG REQUIRED)
find_package(ZLIB REQUIRED)
