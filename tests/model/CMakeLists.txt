pd_test(model_test
  SOURCES config_test.cpp encodings_test.cpp families_test.cpp hybrid_test.cpp
          mlx_quantised_test.cpp model_test.cpp quantised_test.cpp
  LIBRARIES pd_model)

# For tests/oracles/test_encodings.py.
add_executable(safetensors_expand expand.cpp)
target_link_libraries(safetensors_expand PRIVATE pd_model)
set_target_properties(safetensors_expand PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
add_dependencies(tests safetensors_expand)

# For tests/oracles/test_published_configs.py.
add_executable(describe_config describe.cpp)
target_link_libraries(describe_config PRIVATE pd_model)
set_target_properties(describe_config PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
add_dependencies(tests describe_config)
