pd_test(device_test SOURCES sampling_test.cpp LIBRARIES pd_device)
