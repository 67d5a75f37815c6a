pd_library(pd_reply SOURCES reply.cpp PUBLIC pd_base PRIVATE pd_chat pd_tokenizer)
