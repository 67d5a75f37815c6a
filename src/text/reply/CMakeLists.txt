pd_library(pd_reply
  SOURCES call_reader.cpp dialect.cpp json_types.cpp learning.cpp pattern.cpp reply.cpp syntax.cpp
          tagged_reader.cpp tool_table.cpp value_reader.cpp
  PUBLIC pd_base pd_chat)
