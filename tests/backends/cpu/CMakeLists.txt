# scripts/test_neon.sh builds these tests too, so they use only GoogleTest and the kernels.
pd_test(cpu_kernels_test SOURCES kernels_test.cpp LIBRARIES pd_cpu pd_test_models)
