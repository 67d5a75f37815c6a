pd_test(cli_test SOURCES answers_test.cpp devices_test.cpp models_test.cpp saved_prompts_test.cpp
  usage_test.cpp)
add_dependencies(cli_test pd-engine coreml_stand_in)
target_compile_definitions(cli_test PRIVATE
  PD_ENGINE="$<TARGET_FILE:pd-engine>" PD_STAND_IN="$<TARGET_FILE:coreml_stand_in>")
