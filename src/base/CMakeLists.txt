pd_library(pd_base
  SOURCES buffer.cpp companion.cpp fault_guard.cpp files.cpp json.cpp mapped_file.cpp numbers.cpp
          part_name.cpp proc_files.cpp system.cpp thread_pool.cpp utf8.cpp
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE utf8proc::utf8proc ${CMAKE_DL_LIBS})
