pd_library(pd_grammar
  SOURCES constant.cpp grammar.cpp matcher.cpp rules.cpp schema.cpp schema_reader.cpp
  PUBLIC pd_base
  PRIVATE pd_tokenizer)
