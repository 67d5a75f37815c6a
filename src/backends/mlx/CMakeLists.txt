pd_library(pd_mlx SOURCES mlx.cpp PUBLIC pd_device PRIVATE ${CMAKE_DL_LIBS})
if(NOT PD_HAVE_MLX)
  target_compile_definitions(pd_mlx PRIVATE PD_MLX_MODULE="")
  return()
endif()

# All that touches MLX is in a module, so that the program starts where MLX is missing. Symbols keep
# their default visibility: that is what lets the program catch the module's Error by its type.
pd_library(pd_mlx_device
  SOURCES module/attention.cpp module/block_kernel.cpp module/blocks.cpp module/convolution.cpp
          module/elementwise.cpp module/experts.cpp module/kv_cache.cpp module/kv_coder.cpp module/latent_attention.cpp
          module/layer_input.cpp module/linear.cpp module/linear_attention.cpp module/mlp.cpp
          module/mlx_thread.cpp module/packed.cpp module/products.cpp module/recurrence.cpp
          module/rotation.cpp module/runner.cpp module/sampler.cpp module/session.cpp
          module/short_conv.cpp module/small_floats.cpp module/transformer.cpp
  PUBLIC pd_device mlx)

# Metal compiles this header as the program runs, from a raw string literal.
file(READ module/block_dot.h text)
string(REPLACE "#pragma once" "" text "${text}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS module/block_dot.h)
file(CONFIGURE OUTPUT backends/mlx/block_dot.inc CONTENT "R\"metal(@text@)metal\"\n" @ONLY)
target_include_directories(pd_mlx_device PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

add_library(pd_mlx_module MODULE module/backend.cpp)
target_link_libraries(pd_mlx_module PRIVATE pd_mlx_device)
target_compile_definitions(pd_mlx_module PRIVATE PD_MLX_BUILT_FOR="${PD_MLX_BUILT_FOR}")
set_target_properties(pd_mlx_module PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
add_dependencies(pd_mlx pd_mlx_module)
target_compile_definitions(pd_mlx PRIVATE PD_MLX_MODULE="$<TARGET_FILE_NAME:pd_mlx_module>")

# The programs in tests/bin look in ../lib too.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
file(CREATE_LINK ../lib ${PROJECT_BINARY_DIR}/tests/lib SYMBOLIC)
