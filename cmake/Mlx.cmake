# Sets PD_HAVE_MLX, and defines the target mlx, if MLX is there: the wheel that `make` installs in
# .deps/mlx, or the folder that MLX_ROOT names.

set(PD_HAVE_MLX OFF)
if(NOT PD_MLX)
  return()
endif()

if(EXISTS ${PROJECT_SOURCE_DIR}/.deps/mlx/.pip-installed)
  file(GLOB wheels ${PROJECT_SOURCE_DIR}/.deps/mlx/lib/python3.??/site-packages/mlx)
endif()
find_package(MLX 0.32 CONFIG QUIET HINTS ${MLX_ROOT} ${wheels} NO_DEFAULT_PATH)
if(NOT MLX_FOUND)
  message(STATUS "No MLX: building without the mlx device")
  return()
endif()
# The Mac wheel names frameworks by their paths in its builder's Xcode. libmlx links them itself.
set_target_properties(mlx PROPERTIES INTERFACE_LINK_LIBRARIES "")
set(PD_HAVE_MLX ON)

# Each macOS has a wheel of its own, and `devices` and `doctor` name the one in use.
set(PD_MLX_BUILT_FOR "")
file(GLOB record ${MLX_DIR}/../../../../mlx_metal-*.dist-info/WHEEL)
if(record)
  file(READ ${record} tags)
  string(REGEX MATCH "macosx_([0-9]+)" tag "${tags}")
  set(PD_MLX_BUILT_FOR " for macOS ${CMAKE_MATCH_1}")
endif()
