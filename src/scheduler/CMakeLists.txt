pd_library(pd_scheduler
  SOURCES prefix_cache.cpp scheduler.cpp steering.cpp steps.cpp worker.cpp
  PUBLIC pd_planner)
