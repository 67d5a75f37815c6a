pd_test(device_test
  SOURCES expert_cache_test.cpp kv_pages_test.cpp kv_q8_test.cpp sampling_test.cpp spread_test.cpp
  LIBRARIES pd_device pd_test_models)
