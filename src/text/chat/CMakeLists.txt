pd_library(pd_chat
  SOURCES chat_template.cpp conversation_values.cpp
          jinja/collection_filters.cpp jinja/expression_parser.cpp jinja/filters.cpp
          jinja/formatting.cpp jinja/globals.cpp jinja/interpreter.cpp
          jinja/lexer.cpp jinja/loop.cpp jinja/methods.cpp jinja/operators.cpp jinja/parser.cpp
          jinja/predicates.cpp jinja/printing.cpp jinja/strings.cpp jinja/value.cpp
  PUBLIC pd_base
  PRIVATE utf8proc::utf8proc)
