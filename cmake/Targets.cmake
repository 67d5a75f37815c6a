# How every target of ours is compiled.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 16)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Designated initialisers leave fields at their defaults on purpose.
set(PD_WARNINGS -Wall -Wextra -Wshadow -Wno-missing-field-initializers -Wno-sign-compare)
# In a unity build, GCC takes each source file for a header.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  list(APPEND PD_WARNINGS -Wno-subobject-linkage)
endif()
if(PD_WERROR)
  list(APPEND PD_WARNINGS -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${PD_WARNINGS}>")

if(PD_SANITIZE)
  add_compile_options(-fsanitize=${PD_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${PD_SANITIZE})
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
endif()

# pd_library(NAME SOURCES ... [PUBLIC libraries...] [PRIVATE libraries...])
function(pd_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(${name} STATIC ${ARG_SOURCES})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()
