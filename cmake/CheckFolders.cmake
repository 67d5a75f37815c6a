# Run with ROOT and FOLDERS, the folders of src in order and separated by commas. Fails if a file
# includes a header of a later folder, or if one back end includes another's.

cmake_minimum_required(VERSION 3.25)
string(REPLACE "," ";" folders "${FOLDERS}")
set(allowed pd)
foreach(folder IN LISTS folders)
  file(GLOB_RECURSE files ${ROOT}/src/${folder}/*.h ${ROOT}/src/${folder}/*.cpp
       ${ROOT}/src/${folder}/*.cu ${ROOT}/src/${folder}/*.cuh)
  set(usable ${allowed})
  if(folder MATCHES "^backends/")
    list(FILTER usable EXCLUDE REGEX "^backends/")
  endif()
  list(APPEND allowed ${folder})
  list(JOIN usable "|" pattern)
  foreach(file IN LISTS files)
    file(STRINGS ${file} includes REGEX "^ *# *include *\"")
    list(FILTER includes EXCLUDE REGEX "\"(${pattern}|${folder})/[^.]")
    if(includes)
      list(GET includes 0 first)
      message(SEND_ERROR "${file} may not have ${first}: see the folders in docs/architecture.md")
    endif()
  endforeach()
endforeach()
