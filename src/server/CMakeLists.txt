pd_library(pd_server
  SOURCES chat_request.cpp choice.cpp completion.cpp fields.cpp fleet.cpp guard.cpp http.cpp
          kv_service.cpp metrics.cpp request.cpp responses.cpp served_model.cpp server.cpp
          tokens.cpp
  PUBLIC pd_engine
  PRIVATE pd_grammar pd_remote pd_reply)
target_include_directories(pd_server SYSTEM PRIVATE ${HTTPLIB_INCLUDE_DIR})
