cmake_minimum_required(VERSION 3.25)
if(SKBUILD)
  include(cmake/Wheel.cmake)
endif()
project(pd-engine VERSION 0.1.0 LANGUAGES CXX)

option(PD_CUDA "Build the CUDA back end if its toolkit is found" ON)
option(PD_MLX "Build the MLX back end if MLX is found" ON)
option(PD_TESTS "Configure the tests" ON)
option(PD_WERROR "Treat compiler warnings as errors" OFF)
set(PD_SANITIZE "" CACHE STRING "Value of -fsanitize=, such as address,undefined")

include(cmake/Targets.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)
include(cmake/Mlx.cmake)

# A folder may use only the folders before it, and no back end may use another.
set(folders base model text device backends/reference backends/cpu backends/cuda backends/mlx
    backends/coreml backends/remote planner scheduler engine conversation api server cli python)
foreach(folder IN LISTS folders)
  add_subdirectory(src/${folder})
endforeach()
list(JOIN folders "," PD_FOLDERS)
add_custom_target(check_folders VERBATIM COMMENT "Checking which folders use which"
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DFOLDERS=${PD_FOLDERS}
          -P ${PROJECT_SOURCE_DIR}/cmake/CheckFolders.cmake)
add_dependencies(pd-engine check_folders)

add_subdirectory(bench)
include(cmake/Install.cmake)

if(PD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
