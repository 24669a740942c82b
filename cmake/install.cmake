# `cmake --install`: the command, the library, its headers, and what find_package(bitlathe) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/bitlathe)
set_target_properties(bitlathe_cli PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS bitlathe_cli)
install(TARGETS bitlathe EXPORT bitlathe-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/bitlathe TYPE INCLUDE)
install(EXPORT bitlathe-targets NAMESPACE bitlathe:: DESTINATION ${package_folder})

# Each package that the library links has the name of its targets' namespace.
get_target_property(linked bitlathe LINK_LIBRARIES)
foreach(library IN LISTS linked)
  if(TARGET ${library})
    string(REGEX REPLACE "::.*" "" package ${library})
    list(APPEND bitlathe_linked_packages ${package})
  endif()
endforeach()
list(REMOVE_DUPLICATES bitlathe_linked_packages)
set(bitlathe_build_prefixes ${CMAKE_PREFIX_PATH} $ENV{CMAKE_PREFIX_PATH})
configure_file(cmake/bitlathe-config.cmake.in bitlathe-config.cmake @ONLY)
write_basic_package_version_file(bitlathe-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/bitlathe-config.cmake
  ${PROJECT_BINARY_DIR}/bitlathe-config-version.cmake DESTINATION ${package_folder})
