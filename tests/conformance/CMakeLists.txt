pd_test(conformance_test
  SOURCES devices.cpp draft_test.cpp exact_test.cpp feature_test.cpp kv_q8_test.cpp
          loopback_worker.cpp pair_test.cpp quantised_test.cpp reference_test.cpp runner_test.cpp
  LIBRARIES pd_cpu pd_cuda pd_mlx pd_remote pd_server pd_test_ane pd_test_models)

add_executable(prediction_head prediction_head.cpp)
target_link_libraries(prediction_head PRIVATE pd_engine pd_test_models)
set_target_properties(prediction_head PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
add_dependencies(tests prediction_head)
