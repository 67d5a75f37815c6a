add_subdirectory(hub)

pd_library(pd_model
  SOURCES config.cpp model.cpp random_weights.cpp rope.cpp safetensors.cpp spec.cpp
  PUBLIC pd_base
  PRIVATE PkgConfig::xxhash)
