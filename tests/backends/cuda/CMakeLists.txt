if(PD_HAVE_CUDA)
  pd_test(cuda_test SOURCES cuda_test.cpp experts_test.cpp kernels_test.cpp offload_test.cpp
    products_test.cpp
    LIBRARIES pd_cpu pd_cuda pd_scheduler pd_test_models CUDA::cudart_static)
endif()
