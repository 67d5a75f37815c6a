cmake_minimum_required(VERSION 3.25)
project(pd-engine VERSION 0.1.0 LANGUAGES CXX)

option(PD_CUDA "Build the CUDA back end if its toolkit is found" ON)
option(PD_TESTS "Configure the tests" ON)
option(PD_WERROR "Treat compiler warnings as errors" OFF)
set(PD_SANITIZE "" CACHE STRING "Value of -fsanitize=, such as address,undefined")

include(cmake/Targets.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)

# A folder may use only the folders above it.
add_subdirectory(src/base)
add_subdirectory(src/model)
add_subdirectory(src/text)
add_subdirectory(src/device)
add_subdirectory(src/backends/reference)
add_subdirectory(src/backends/cpu)
add_subdirectory(src/backends/cuda)
add_subdirectory(src/scheduler)
add_subdirectory(src/engine)
add_subdirectory(src/cli)

if(PD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
