pd_test(gguf_test
  SOURCES architectures_test.cpp end_tokens_test.cpp file_test.cpp model_test.cpp text_test.cpp writer.cpp
  LIBRARIES pd_engine)

# For tests/oracles/test_gguf.py.
add_executable(gguf_expand expand.cpp)
target_link_libraries(gguf_expand PRIVATE pd_model)
set_target_properties(gguf_expand PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
add_dependencies(tests gguf_expand)
