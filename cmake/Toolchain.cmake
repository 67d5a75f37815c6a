# Points CMake at the environment that scripts/setup.sh creates. On macOS the compiler is Apple's.

get_filename_component(PD_ENV "${CMAKE_CURRENT_LIST_DIR}/../.deps/env" ABSOLUTE)
list(PREPEND CMAKE_PREFIX_PATH "${PD_ENV}")
set(CMAKE_BUILD_RPATH "${PD_ENV}/lib")

file(GLOB PD_ENV_CXX "${PD_ENV}/bin/*-conda-linux-gnu-g++")
if(PD_ENV_CXX)
  set(CMAKE_CXX_COMPILER "${PD_ENV_CXX}")
  set(CMAKE_CUDA_HOST_COMPILER "${PD_ENV_CXX}")
endif()

set(CMAKE_CXX_COMPILER_LAUNCHER "${PD_ENV}/bin/ccache")
set(CMAKE_CUDA_COMPILER_LAUNCHER "${PD_ENV}/bin/ccache")
