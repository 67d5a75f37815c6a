pd_library(pd_scheduler
  SOURCES admission.cpp batching.cpp checkpoints.cpp logit_editor.cpp prefix_cache.cpp
          scheduler.cpp steps.cpp worker.cpp
  PUBLIC pd_planner)
