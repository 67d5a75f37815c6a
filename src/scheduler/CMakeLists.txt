pd_library(pd_scheduler
  SOURCES admission.cpp batching.cpp checkpoints.cpp drafting.cpp logit_editor.cpp
          prefix_cache.cpp scheduler.cpp steps.cpp worker.cpp
          drafts/acceptance.cpp drafts/lengths.cpp drafts/lookup.cpp drafts/model_drafter.cpp
          drafts/step_times.cpp
  PUBLIC pd_planner)
