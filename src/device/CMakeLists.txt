pd_library(pd_device
  SOURCES backend.cpp chained_runner.cpp compare.cpp expert_cache.cpp kv_pages.cpp paged_runner.cpp
          progress.cpp retention.cpp runner.cpp sampling.cpp spread.cpp
  PUBLIC pd_model)
