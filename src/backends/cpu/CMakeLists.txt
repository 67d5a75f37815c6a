pd_library(pd_cpu
  SOURCES attention.cpp batch.cpp cpu.cpp experts.cpp forward.cpp host_products.cpp kernels.cpp kv_layout.cpp
          latent_attention.cpp layer_input.cpp linear_attention.cpp mlp.cpp panels.cpp projector.cpp
          short_conv.cpp weights.cpp
  PUBLIC pd_device
  PRIVATE hwy::hwy)
# Sanitizer builds would crawl with the register tiles left in memory. And with checks on those tiles,
# GCC needs over a quarter of an hour, so it checks only the accesses to the heap.
set(options -O2)
if(PD_SANITIZE MATCHES address AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  list(APPEND options -fno-sanitize=undefined -fno-sanitize-address-use-after-scope --param=asan-stack=0)
endif()
# Kernels that must agree in every bit cannot leave it to the compiler which operations to fuse.
list(APPEND options -ffp-contract=off)
set_source_files_properties(kernels.cpp PROPERTIES COMPILE_OPTIONS "${options}")
