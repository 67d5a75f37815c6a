pd_test(model_test SOURCES config_test.cpp model_test.cpp LIBRARIES pd_model)
