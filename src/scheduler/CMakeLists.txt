pd_library(pd_scheduler
  SOURCES prefix_cache.cpp scheduler.cpp worker.cpp
  PUBLIC pd_device)
