pd_library(pd_engine
  SOURCES devices.cpp engine.cpp generation.cpp model_text.cpp verify.cpp
  PUBLIC pd_chat pd_hub pd_scheduler pd_tokenizer
  PRIVATE pd_cpu pd_cuda pd_reference)
