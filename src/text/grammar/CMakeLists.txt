pd_library(pd_grammar SOURCES grammar.cpp matcher.cpp rules.cpp schema.cpp
  PUBLIC pd_base
  PRIVATE pd_tokenizer)
