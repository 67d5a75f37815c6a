pd_library(pd_conversation
  SOURCES branch_points.cpp call_grammar.cpp context_limit.cpp control_tokens.cpp embedder.cpp
          omissions.cpp prompter.cpp reply_stream.cpp responder.cpp
  PUBLIC pd_engine pd_grammar pd_reply)
