pd_test(mlx_test SOURCES mlx_test.cpp LIBRARIES pd_mlx pd_test_models)

if(PD_HAVE_MLX)
  pd_test(mlx_module_test
    SOURCES kv_cache_test.cpp linear_test.cpp memory_test.cpp recurrence_test.cpp
    LIBRARIES pd_mlx_device pd_test_models)
  if(NOT APPLE)
    # MLX needs a newer glibc than the one we link with, and finds it at run time.
    target_link_options(mlx_module_test PRIVATE LINKER:--allow-shlib-undefined)
  endif()
endif()
