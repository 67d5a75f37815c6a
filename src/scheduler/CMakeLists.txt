pd_library(pd_scheduler
  SOURCES admission.cpp batching.cpp checkpoints.cpp drafting.cpp logit_editor.cpp
          prefix_cache.cpp saving.cpp scheduler.cpp steps.cpp worker.cpp
          drafts/acceptance.cpp drafts/lengths.cpp drafts/lookup.cpp drafts/model_drafter.cpp
          drafts/step_times.cpp
          saved/chain.cpp saved/folder.cpp saved/piece.cpp saved/restorer.cpp saved/saver.cpp
  PUBLIC pd_planner
  PRIVATE PkgConfig::xxhash)
