pd_library(pd_reference
  SOURCES attention.cpp experts.cpp forward.cpp mlp.cpp ops.cpp reference.cpp
  PUBLIC pd_device)
