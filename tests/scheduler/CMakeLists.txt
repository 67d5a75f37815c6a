pd_test(scheduler_test SOURCES drafts_test.cpp saved_test.cpp scheduler_test.cpp state_test.cpp
  LIBRARIES pd_scheduler pd_test_models)
