set(beside_tests ${PROJECT_BINARY_DIR}/tests/bin)

add_library(coreml_stand_in MODULE
  stand_in/arrays.cpp stand_in/energy.cpp stand_in/foundation.cpp stand_in/model.cpp
  stand_in/plan.cpp stand_in/runtime.cpp)
target_include_directories(coreml_stand_in PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(coreml_stand_in PRIVATE pd_coreml)
set_target_properties(coreml_stand_in PROPERTIES
  PREFIX "" SUFFIX .so LIBRARY_OUTPUT_DIRECTORY ${beside_tests})

add_custom_command(OUTPUT ${beside_tests}/pd-ane-probe DEPENDS pd-ane-probe
  COMMAND ${CMAKE_COMMAND} -E rm -f ${beside_tests}/pd-ane-probe
  COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_FILE:pd-ane-probe> ${beside_tests}/pd-ane-probe)
add_custom_target(probe_beside_tests DEPENDS ${beside_tests}/pd-ane-probe)

pd_library(pd_test_ane SOURCES stand_in.cpp PUBLIC pd_ane pd_test_support)
add_dependencies(pd_test_ane coreml_stand_in probe_beside_tests)

pd_test(ane_test
  SOURCES ane_test.cpp package_test.cpp stand_in_test.cpp
  LIBRARIES pd_test_ane pd_test_models)
