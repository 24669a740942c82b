# A first run waits for this build, and most of a file's time goes on the templates that its
# neighbours use too. So each folder is one translation unit, and names that are private to a file
# must differ within a folder. Apart from it stay the codecs and vector kernels, where inlining decides
# the speed, and any file with options or definitions of its own.
set_target_properties(bitlathe PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
get_target_property(sources bitlathe SOURCES)
foreach(source IN LISTS sources)
  cmake_path(ABSOLUTE_PATH source)
  cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR}/src OUTPUT_VARIABLE folder)
  cmake_path(GET folder PARENT_PATH folder)
  file(STRINGS ${source} is_kernel REGEX foreach_target)
  if(NOT is_kernel AND NOT folder MATCHES ^codecs)
    if(folder MATCHES "^(files|report|outputs)/" AND NOT folder MATCHES onnx)
      # Their subfolders are small, and share one unit.
      cmake_path(GET folder PARENT_PATH folder)
    endif()
    string(REPLACE / _ group ${folder})
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endif()
endforeach()
