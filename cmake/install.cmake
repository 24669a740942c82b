# `cmake --install`: the command, the library, its headers, and what find_package(bitlathe) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/bitlathe)
set_target_properties(bitlathe_cli PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
if(TARGET bitlathe_llama)
  # The run paths through which the command, and programs that link the library, find the module.
  set(module_folder ${CMAKE_INSTALL_LIBDIR}/bitlathe)
  file(RELATIVE_PATH from_command ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/bitlathe)
  set_property(TARGET bitlathe_cli APPEND PROPERTY INSTALL_RPATH $ORIGIN $ORIGIN/${from_command})
  # Otherwise CMake pads the built command's path with empty entries, which mean the current folder.
  set_target_properties(bitlathe_cli PROPERTIES BUILD_WITH_INSTALL_RPATH ON)
  target_link_options(bitlathe INTERFACE
    $<INSTALL_INTERFACE:LINKER:-rpath,$<INSTALL_PREFIX>/${module_folder}>)
  install(TARGETS bitlathe_llama DESTINATION ${module_folder})
endif()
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
