pd_library(pd_engine
  SOURCES account.cpp devices.cpp engine.cpp generation.cpp gguf_text.cpp measure.cpp model_text.cpp perplexity.cpp
          verify.cpp
  PUBLIC pd_chat pd_hub pd_scheduler pd_tokenizer
  PRIVATE pd_ane pd_coreml pd_cpu pd_cuda pd_mlx pd_reference pd_remote)
