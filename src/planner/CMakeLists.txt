pd_library(pd_planner
  SOURCES calibrate.cpp gain.cpp plan.cpp planner.cpp profile.cpp profile_store.cpp
  PUBLIC pd_device)
