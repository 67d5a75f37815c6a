# Comes first when pip builds the Python package. It sets up the same compiler and libraries as `make`.

macro(run_script)
  execute_process(COMMAND bash ${ARGN} WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
    OUTPUT_VARIABLE script_output OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endmacro()

run_script(scripts/setup.sh build)
set(CMAKE_TOOLCHAIN_FILE ${CMAKE_CURRENT_SOURCE_DIR}/cmake/Toolchain.cmake CACHE FILEPATH "")
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "")
set(CMAKE_UNITY_BUILD ON CACHE BOOL "")
set(PD_TESTS OFF CACHE BOOL "")
# Elsewhere MLX runs only on the CPU, where it serves the tests.
set(PD_MLX ${CMAKE_HOST_APPLE} CACHE BOOL "")
if(PD_MLX)
  run_script(scripts/setup.sh mlx)
endif()

option(PD_ALL_CARDS "Compile for every generation of NVIDIA card, and not only this machine's" OFF)
if(NOT PD_ALL_CARDS)
  run_script(scripts/cards.sh)
  if(script_output STREQUAL none)
    set(PD_CUDA OFF CACHE BOOL "")
  else()
    set(PD_CUDA_MAJORS "${script_output}" CACHE STRING "")
    find_program(system_nvcc NAMES $ENV{CUDACXX} nvcc PATHS /usr/local/cuda/bin /opt/cuda/bin)
    if(NOT system_nvcc)
      run_script(scripts/setup.sh cuda)
    endif()
  endif()
endif()
