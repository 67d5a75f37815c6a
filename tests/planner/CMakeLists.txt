pd_test(planner_test SOURCES planner_test.cpp LIBRARIES pd_planner pd_test_models)
