# Run by every build, with ROOT, OUT, VERSION and BACKENDS. OUT changes only if its text does.

if(EXISTS ${ROOT}/.git)
  execute_process(COMMAND git -C ${ROOT} describe --always --dirty=-modified --exclude=*
    OUTPUT_VARIABLE COMMIT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if("${COMMIT}" STREQUAL "")
  set(COMMIT unknown)
endif()
configure_file(${ROOT}/src/engine/version.cpp.in ${OUT} @ONLY)
