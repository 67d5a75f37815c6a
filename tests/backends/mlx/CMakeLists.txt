pd_test(mlx_test SOURCES mlx_test.cpp LIBRARIES pd_mlx pd_test_models)

if(PD_HAVE_MLX)
  pd_test(mlx_kv_cache_test SOURCES kv_cache_test.cpp LIBRARIES pd_mlx_device)
  if(NOT APPLE)
    # MLX needs a newer glibc than the one we link with, and finds it at run time.
    target_link_options(mlx_kv_cache_test PRIVATE LINKER:--allow-shlib-undefined)
  endif()
endif()
