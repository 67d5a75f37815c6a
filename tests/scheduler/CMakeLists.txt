pd_test(scheduler_test SOURCES scheduler_test.cpp LIBRARIES pd_scheduler)
