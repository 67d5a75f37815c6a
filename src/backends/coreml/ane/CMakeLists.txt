# Apple's frameworks are opened at run time, so this builds the same way on every system.
pd_library(pd_ane
  SOURCES ane.cpp block.cpp compiled_model.cpp core_ml_package.cpp energy.cpp kv_check.cpp
          objc.cpp placement.cpp probe.cpp process.cpp surface.cpp verdict.cpp
  PUBLIC pd_coreml
  PRIVATE ${CMAKE_DL_LIBS})

# A program that uses pd_ane needs this one beside it.
add_executable(pd-ane-probe probe_main.cpp)
target_link_libraries(pd-ane-probe PRIVATE pd_ane)

# Core ML keeps what it compiles by a program's bundle id. With one id, the engine finds the probe's.
function(pd_share_core_ml_cache program)
  if(APPLE)
    target_link_options(${program} PRIVATE
      "LINKER:-sectcreate,__TEXT,__info_plist,${CMAKE_CURRENT_FUNCTION_LIST_DIR}/Info.plist")
  endif()
endfunction()
pd_share_core_ml_cache(pd-ane-probe)
