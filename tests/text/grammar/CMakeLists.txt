pd_test(grammar_test SOURCES grammar_test.cpp LIBRARIES pd_grammar pd_reply pd_tokenizer)

# For tests/oracles/test_grammar.py.
add_executable(grammar_walk walk.cpp)
target_link_libraries(grammar_walk PRIVATE pd_grammar pd_tokenizer)
target_compile_options(grammar_walk PRIVATE -O1)
set_target_properties(grammar_walk PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
add_dependencies(tests grammar_walk)
