# Part of installing; see Install.cmake. Copies the libraries that came from .deps, with their licences.

cmake_policy(VERSION 3.25)
set(prefix "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}")
set(licences "${prefix}/share/pd-engine/licenses")
file(MAKE_DIRECTORY "${prefix}/lib/pd-engine" "${licences}")

# The system's own libraries, and so all that they lead to, stay where they are.
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${PROGRAM} MODULES ${MODULE}
  RESOLVED_DEPENDENCIES_VAR libraries UNRESOLVED_DEPENDENCIES_VAR unresolved
  CONFLICTING_DEPENDENCIES_PREFIX conflicts
  POST_INCLUDE_REGEXES "/\\.deps/" POST_EXCLUDE_REGEXES ".*")
foreach(name IN LISTS conflicts_FILENAMES)
  list(GET conflicts_${name} 0 first)
  list(APPEND libraries ${first})
endforeach()

set(wanted "")
foreach(library IN LISTS libraries)
  cmake_path(GET library FILENAME name)
  file(REAL_PATH ${library} real)
  # By a rename, since the last install may be running.
  file(COPY_FILE ${real} "${prefix}/lib/pd-engine/${name}.part")
  file(RENAME "${prefix}/lib/pd-engine/${name}.part" "${prefix}/lib/pd-engine/${name}")
  cmake_path(GET real FILENAME real_name)
  list(APPEND wanted "lib/${real_name}")
  if(real_name MATCHES "^libstdc\\+\\+\\.so\\.(.*)")
    file(WRITE "${prefix}/lib/cmake/pd-engine/libstdc++-version" ${CMAKE_MATCH_1})
  endif()
endforeach()

# These are compiled in, and known by a header.
list(APPEND wanted include/CLI/CLI.hpp include/httplib.h include/indicators/progress_bar.hpp
     include/nlohmann/json.hpp)
set(index "")
file(GLOB records ${ROOT}/.deps/env/conda-meta/*.json)
foreach(record IN LISTS records)
  file(READ ${record} json)
  foreach(file IN LISTS wanted)
    string(FIND "${json}" "\"${file}\"" at)
    if(at EQUAL -1)
      continue()
    endif()
    foreach(key name version license extracted_package_dir)
      string(JSON ${key} GET "${json}" ${key})
    endforeach()
    string(APPEND index "${name} ${version}: ${license}\n")
    # Some packages keep theirs in the environment.
    file(GLOB texts ${extracted_package_dir}/info/licenses/* ${ROOT}/.deps/env/share/licenses/${name}/*)
    if(license MATCHES "GCC-exception")
      file(GLOB texts ${texts} ${ROOT}/.deps/env/share/licenses/gcc*/*)
    endif()
    if(NOT texts)
      message(WARNING "The licence text of ${name} is missing; delete .deps and make again")
    endif()
    file(COPY ${texts} DESTINATION "${licences}/${name}" FOLLOW_SYMLINK_CHAIN)
    break()
  endforeach()
endforeach()

if(MODULE)
  file(GLOB shaders ${MLX_FOLDER}/*.metallib)
  file(COPY ${shaders} DESTINATION "${prefix}/lib/pd-engine")
  file(GLOB texts ${MLX_FOLDER}/../../mlx*.dist-info/licenses/*)
  file(COPY ${texts} DESTINATION "${licences}/mlx")
  string(APPEND index "mlx: MIT\n")
  if(NOT CMAKE_HOST_APPLE)
    string(APPEND index "BLAS and LAPACK, from MLX's wheel: BSD-3-Clause\n"
           "libgfortran and libquadmath, from MLX's wheel: GPL-3.0 WITH GCC-exception-3.1, and LGPL-2.1\n")
  endif()
endif()
if(CUDA_FOLDER)
  file(GLOB texts ${CUDA_FOLDER}/../EULA.txt ${CUDA_FOLDER}/../LICENSE)
  file(COPY ${texts} DESTINATION "${licences}/cuda")
  string(APPEND index "NVIDIA's CUDA runtime: https://docs.nvidia.com/cuda/eula/\n")
endif()
file(WRITE "${licences}/INDEX.txt" "${index}")
