add_subdirectory(hub)

pd_library(pd_model
  SOURCES config.cpp matrix.cpp model.cpp quantised.cpp quantiser.cpp random_weights.cpp rope.cpp
          safetensors.cpp spec.cpp
  PUBLIC pd_base
  PRIVATE PkgConfig::xxhash)
