add_subdirectory(hub)

pd_library(pd_model
  SOURCES bit_stream.cpp config.cpp config_rules.cpp matrix.cpp mlx_quantised.cpp model.cpp
          quantised.cpp quantiser.cpp random_weights.cpp rope.cpp safetensors.cpp spec.cpp
          gguf/config.cpp gguf/file.cpp gguf/metadata.cpp gguf/tensors.cpp gguf/types.cpp
          families.cpp family_config.cpp feature_set.cpp layer_weights.cpp loader.cpp roles.cpp
          rope_config.cpp row_view.cpp spec_identity.cpp tensor_reader.cpp gguf/tensor_names.cpp
          gguf/end_tokens.cpp turn_ends.cpp gguf/architectures.cpp gguf/heads.cpp gguf/settings.cpp
          family_keys.cpp feed_forward_config.cpp hybrid_config.cpp hybrid_families.cpp
          gguf/feed_forwards.cpp gguf/hybrid_architectures.cpp gguf/mixers.cpp pooling.cpp
          pooling_config.cpp
  PUBLIC pd_base
  PRIVATE PkgConfig::xxhash)
target_sources(pd_model PRIVATE encodings/floats.cpp encodings/gguf_blocks.cpp encodings/integers.cpp
                                encodings/settings.cpp encodings/stored.cpp)
