pd_test(device_test SOURCES kv_pages_test.cpp kv_q8_test.cpp sampling_test.cpp LIBRARIES pd_device)
