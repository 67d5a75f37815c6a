# Part of installing a wheel on Linux. Python may have loaded the system's libssl or libstdc++ already,
# which would then stand in for our later ones. So ours get other names.

cmake_policy(VERSION 3.25)
set(prefix "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}")
set(folder "${prefix}/lib/pd-engine")
file(GLOB names RELATIVE "${folder}" "${folder}/*.so*")
file(GLOB users "${prefix}/bin/*" "${prefix}/lib/*.so")
set(replacements "")
foreach(name IN LISTS names)
  list(APPEND replacements --replace-needed ${name} pd-${name})
  file(RENAME "${folder}/${name}" "${folder}/pd-${name}")
  execute_process(COMMAND ${PATCHELF} --set-soname pd-${name} "${folder}/pd-${name}"
    COMMAND_ERROR_IS_FATAL ANY)
  list(APPEND users "${folder}/pd-${name}")
endforeach()
foreach(user IN LISTS users)
  execute_process(COMMAND ${PATCHELF} ${replacements} "${user}" COMMAND_ERROR_IS_FATAL ANY)
endforeach()
