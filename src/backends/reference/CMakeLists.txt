pd_library(pd_reference
  SOURCES attention.cpp experts.cpp forward.cpp latent_attention.cpp mlp.cpp ops.cpp recurrent.cpp
          reference.cpp
  PUBLIC pd_device)
