pd_library(pd_device
  SOURCES backend.cpp compare.cpp kv_pages.cpp paged_runner.cpp progress.cpp retention.cpp
          runner.cpp sampling.cpp
  PUBLIC pd_model)
