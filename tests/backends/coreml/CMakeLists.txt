pd_test(coreml_test
  SOURCES driver_test.cpp export_test.cpp simulator_test.cpp
  LIBRARIES pd_coreml pd_test_models)

# For tests/oracles/test_coreml.py.
add_executable(coreml_predict predict.cpp)
target_include_directories(coreml_predict PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(coreml_predict PRIVATE pd_coreml)
set_target_properties(coreml_predict PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
add_dependencies(tests coreml_predict)
