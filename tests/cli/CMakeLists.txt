pd_test(cli_test SOURCES cli_test.cpp)
add_dependencies(cli_test pd-engine)
target_compile_definitions(cli_test PRIVATE PD_ENGINE="$<TARGET_FILE:pd-engine>")
