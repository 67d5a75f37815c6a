# Through libpd itself, so that a function missing from its exports fails to link.
pd_test(library_test SOURCES library_test.cpp LIBRARIES pd)
# The environment's linker looks for libpd's own libraries only under its sysroot.
if(NOT APPLE)
  target_link_options(library_test PRIVATE LINKER:--allow-shlib-undefined)
endif()
