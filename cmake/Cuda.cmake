# Sets PD_HAVE_CUDA if there is a CUDA toolkit that works with our C++ compiler.

set(PD_HAVE_CUDA OFF)
if(NOT PD_CUDA OR APPLE)
  return()
endif()

find_program(PD_NVCC NAMES $ENV{CUDACXX} nvcc
  HINTS ${PROJECT_SOURCE_DIR}/.deps/cuda/bin PATHS /usr/local/cuda/bin /opt/cuda/bin)
if(NOT PD_NVCC)
  message(STATUS "No CUDA toolkit: building without the cuda device")
  return()
endif()

# An old or partial toolkit must not break the whole build, so try it first.
set(probe ${PROJECT_BINARY_DIR}/cuda_probe.cu)
file(WRITE ${probe} "#include <cublasLt.h>\n#include <span>\nstd::span<int> s;\nint main() {}\n")
execute_process(
  COMMAND ${PD_NVCC} -ccbin ${CMAKE_CXX_COMPILER} -std=c++20 -arch=sm_90 -c ${probe} -o ${probe}.o
  RESULT_VARIABLE failed OUTPUT_VARIABLE output ERROR_VARIABLE output)
if(failed)
  message(WARNING "Building without the cuda device, because ${PD_NVCC} does not work here. "
                  "`make cuda-toolkit` installs one that does.\n${output}")
  return()
endif()

# Machine code for Ampere and Ada, Hopper, and both kinds of Blackwell; PTX for whatever is newer.
execute_process(COMMAND ${PD_NVCC} --list-gpu-code OUTPUT_VARIABLE known)
set(architectures "80-real;90a-real;100;120-real")
if(NOT known MATCHES "sm_120")
  set(architectures "80-real;90a-real;90-virtual")
endif()
# With PD_CUDA_MAJORS, such as "8|12", only the code for those generations of card.
if(PD_CUDA_MAJORS)
  set(needed ${architectures})
  list(FILTER needed INCLUDE REGEX "^(${PD_CUDA_MAJORS})0a?(-real)?$")
  if(needed)
    set(architectures ${needed})
  endif()
endif()
set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "GPU architectures to compile for")

set(CMAKE_CUDA_COMPILER ${PD_NVCC})
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
set(PD_HAVE_CUDA ON)
