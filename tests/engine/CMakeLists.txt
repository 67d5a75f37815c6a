pd_test(trace_test SOURCES trace_file_test.cpp LIBRARIES pd_engine)
