# scripts/test_neon.sh builds these tests too, so they use only GoogleTest and the kernels.
pd_test(cpu_kernels_test
  SOURCES attention_test.cpp host_products_test.cpp int8_test.cpp kernel_checks.cpp
          products_test.cpp recurrent_test.cpp vectors_test.cpp
  LIBRARIES pd_cpu pd_test_models)
