pd_test(model_test
  SOURCES config_test.cpp families_test.cpp mlx_quantised_test.cpp model_test.cpp quantised_test.cpp
  LIBRARIES pd_model)
