# Points CMake at the environment that scripts/setup.sh creates. On macOS the compiler is Apple's.

get_filename_component(PD_ROOT "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)
set(PD_ENV "${PD_ROOT}/.deps/env")
list(PREPEND CMAKE_PREFIX_PATH "${PD_ENV}")
set(CMAKE_BUILD_RPATH "${PD_ENV}/lib")
if(CMAKE_HOST_APPLE)
  set(CMAKE_OSX_DEPLOYMENT_TARGET 14.0 CACHE STRING "The earliest macOS that runs the build")
endif()

# Otherwise FindCUDAToolkit pairs our nvcc with any CUDA libraries in the system's folders.
if(EXISTS "${PD_ROOT}/.deps/cuda" AND "$ENV{CUDACXX}" STREQUAL "")
  list(APPEND CMAKE_PREFIX_PATH "${PD_ROOT}/.deps/cuda")
endif()

file(GLOB PD_ENV_CXX "${PD_ENV}/bin/*-conda-linux-gnu-g++")
if(PD_ENV_CXX)
  set(CMAKE_CXX_COMPILER "${PD_ENV_CXX}")
  set(CMAKE_CUDA_HOST_COMPILER "${PD_ENV_CXX}")
endif()

# With relative paths, and the compiler known by its package and not by its date, checkouts in
# different folders share their objects.
set(CMAKE_CXX_COMPILER_LAUNCHER "${PD_ENV}/bin/ccache" "base_dir=${PD_ROOT}" hash_dir=false)
set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
file(GLOB PD_ENV_CXX_PACKAGE RELATIVE "${PD_ENV}" "${PD_ENV}/conda-meta/gxx_impl_*.json")
if(PD_ENV_CXX_PACKAGE)
  list(APPEND CMAKE_CXX_COMPILER_LAUNCHER "compiler_check=string:${PD_ENV_CXX_PACKAGE}")
endif()
