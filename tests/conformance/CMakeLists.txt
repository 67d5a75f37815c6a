pd_test(conformance_test
  SOURCES devices.cpp exact_test.cpp feature_test.cpp loopback_worker.cpp pair_test.cpp
          quantised_test.cpp reference_test.cpp runner_test.cpp
  LIBRARIES pd_cpu pd_cuda pd_mlx pd_remote pd_server pd_test_ane pd_test_models)
