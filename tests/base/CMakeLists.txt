pd_test(base_test
  SOURCES files_test.cpp mapped_file_test.cpp numbers_test.cpp proc_files_test.cpp
          thread_pool_test.cpp
  LIBRARIES pd_base)
