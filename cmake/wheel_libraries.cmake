# Runs at install time, and makes a wheel stand alone: every library but the C runtime is copied
# into it. The copies get names of their own, because a process loads only one library of each name,
# and NumPy or PyTorch may already have brought an older libstdc++ or TBB.
set(package "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/bitlathe")
file(GET_RUNTIME_DEPENDENCIES MODULES "${module}" EXECUTABLES "${command}"
  RESOLVED_DEPENDENCIES_VAR libraries
  PRE_EXCLUDE_REGEXES "^(ld-linux.*|lib(c|m|dl|rt|pthread|gcc_s))\\.so")

set(renames)
set(binaries)
foreach(library IN LISTS libraries)
  cmake_path(GET library FILENAME name)
  string(REGEX REPLACE "^lib" "libbitlathe-" own_name "${name}")
  file(COPY_FILE "${library}" "${package}/${own_name}")
  file(CHMOD "${package}/${own_name}" PERMISSIONS OWNER_READ OWNER_WRITE GROUP_READ WORLD_READ)
  execute_process(COMMAND "${strip}" --strip-unneeded "${package}/${own_name}")
  execute_process(COMMAND "${patchelf}" --set-soname "${own_name}" "${package}/${own_name}"
    COMMAND_ERROR_IS_FATAL ANY)
  list(APPEND renames --replace-needed "${name}" "${own_name}")
  list(APPEND binaries "${own_name}")
endforeach()

foreach(binary IN LISTS binaries module command)
  cmake_path(GET binary FILENAME name)
  if(renames)
    execute_process(COMMAND "${patchelf}" ${renames} "${package}/${name}" COMMAND_ERROR_IS_FATAL ANY)
  endif()
  execute_process(COMMAND "${patchelf}" --force-rpath --set-rpath "$ORIGIN" "${package}/${name}"
    COMMAND_ERROR_IS_FATAL ANY)
endforeach()
