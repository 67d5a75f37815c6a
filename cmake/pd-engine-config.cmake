# find_package(pd-engine) gives the target pd::pd, for both C and C++.

if(TARGET pd::pd)
  return()
endif()
include("${CMAKE_CURRENT_LIST_DIR}/pd-engine-targets.cmake")

# A process has only one libstdc++, so a program whose compiler has an older one must take ours.
function(pd_engine_choose_cxx_library)
  set(stamp "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/libstdc++-version")
  if(NOT CMAKE_CXX_COMPILER_LOADED OR NOT EXISTS "${stamp}")
    return()
  endif()
  file(READ "${stamp}" ours)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libstdc++.so
    OUTPUT_VARIABLE theirs OUTPUT_STRIP_TRAILING_WHITESPACE)
  file(REAL_PATH "${theirs}" theirs)
  if(theirs MATCHES "\\.so\\.([0-9.]+)$" AND CMAKE_MATCH_1 VERSION_LESS ours)
    file(REAL_PATH "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../../pd-engine" folder)
    set_property(TARGET pd::pd APPEND PROPERTY INTERFACE_LINK_LIBRARIES "${folder}/libstdc++.so.6")
  endif()
endfunction()
pd_engine_choose_cxx_library()
