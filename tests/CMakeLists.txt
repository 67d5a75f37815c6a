find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

# Tests are left out of the default build; this target builds them all.
add_custom_target(tests)
set_directory_properties(PROPERTIES EXCLUDE_FROM_ALL ON)

pd_library(pd_test_support SOURCES support/mutator.cpp support/support.cpp
  PUBLIC pd_base GTest::gtest GTest::gmock)
target_include_directories(pd_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(pd_test_support PRIVATE PD_TESTS_DIR="${CMAKE_CURRENT_SOURCE_DIR}")
pd_library(pd_test_models
  SOURCES support/models.cpp support/quantised_models.cpp support/steady_experts.cpp
  PUBLIC pd_reference pd_test_support)

# pd_test(NAME SOURCES ... LIBRARIES ...)
function(pd_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE ${ARG_LIBRARIES} pd_test_support GTest::gtest_main)
  # Optimising GoogleTest's macros takes longer than it saves.
  target_compile_options(${name} PRIVATE -O0)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  add_dependencies(tests ${name})
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES TIMEOUT 600)
endfunction()

add_subdirectory(base)
add_subdirectory(model)
add_subdirectory(model/gguf)
add_subdirectory(model/hub)
add_subdirectory(text/tokenizer)
add_subdirectory(text/chat)
add_subdirectory(text/reply)
add_subdirectory(text/grammar)
add_subdirectory(device)
add_subdirectory(backends/cpu)
add_subdirectory(backends/cuda)
add_subdirectory(backends/mlx)
add_subdirectory(backends/coreml)
add_subdirectory(backends/coreml/ane)
add_subdirectory(backends/remote)
add_subdirectory(conformance)
add_subdirectory(planner)
add_subdirectory(scheduler)
add_subdirectory(engine)
add_subdirectory(conversation)
add_subdirectory(api)
add_subdirectory(server)
add_subdirectory(cli)

# The build's own check of the folders must notice when two of them are the wrong way round.
add_test(NAME Folders.DependOneWay
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DFOLDERS=model,base
          -P ${PROJECT_SOURCE_DIR}/cmake/CheckFolders.cmake)
set_tests_properties(Folders.DependOneWay PROPERTIES PASS_REGULAR_EXPRESSION "\"base/")
