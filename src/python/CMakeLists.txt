# Only a wheel has this module; see cmake/Wheel.cmake.
if(NOT SKBUILD)
  return()
endif()
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
# Our warnings are not for nanobind's own sources.
set_directory_properties(PROPERTIES COMPILE_OPTIONS "")
if(NOT APPLE)
  # Debian's pyconfig.h leads to a header there, where our own compiler does not look.
  add_compile_options(-idirafter /usr/include)
endif()
nanobind_add_module(_pd STABLE_ABI NB_SUPPRESS_WARNINGS module.cpp)
target_compile_options(_pd PRIVATE ${PD_WARNINGS})
target_link_libraries(_pd PRIVATE pd_server)
if(NOT APPLE)
  target_link_options(_pd PRIVATE LINKER:--exclude-libs,ALL)
endif()
add_dependencies(_pd pd-engine)
