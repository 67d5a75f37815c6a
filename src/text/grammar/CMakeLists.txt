pd_library(pd_grammar
  SOURCES calls.cpp compiler.cpp constant.cpp formats.cpp grammar.cpp language.cpp matcher.cpp
          references.cpp regex.cpp regex_syntax.cpp rules.cpp schema.cpp schema_reader.cpp
          string_rules.cpp text.cpp validator.cpp
  PUBLIC pd_base pd_reply
  PRIVATE pd_tokenizer utf8proc::utf8proc)
