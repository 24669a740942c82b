# Lists the files of src/models/families for src/models/family.cpp. They cannot register themselves,
# as the linker drops those objects of a static library that nothing names.
file(GLOB family_names CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src/models/families
  src/models/families/*.cpp)
list(TRANSFORM family_names REPLACE "(.+)\\.cpp" "EACH(\\1)")
list(JOIN family_names " " family_list)
file(CONFIGURE OUTPUT generated/family_list.h CONTENT "#define BITLATHE_FAMILIES(EACH) ${family_list}\n")
set_source_files_properties(src/models/family.cpp PROPERTIES
  INCLUDE_DIRECTORIES ${PROJECT_BINARY_DIR}/generated)
