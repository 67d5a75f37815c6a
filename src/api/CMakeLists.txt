add_library(pd_api OBJECT c.cpp llm.cpp)
target_link_libraries(pd_api PUBLIC pd_conversation)

add_library(pd SHARED)
target_link_libraries(pd PRIVATE pd_api)
target_include_directories(pd INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
set_target_properties(pd PROPERTIES SOVERSION 0 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
add_dependencies(pd pd-ane-probe)
if(NOT APPLE)
  target_link_options(pd PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  set_target_properties(pd PROPERTIES LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
endif()
