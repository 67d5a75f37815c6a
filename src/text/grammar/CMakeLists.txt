pd_library(pd_grammar
  SOURCES calls.cpp compiler.cpp constant.cpp grammar.cpp matcher.cpp rules.cpp schema.cpp
          schema_reader.cpp text.cpp
  PUBLIC pd_base pd_reply
  PRIVATE pd_tokenizer)
