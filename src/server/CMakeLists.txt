pd_library(pd_server
  SOURCES api_error.cpp chat_fields.cpp chat_request.cpp choice.cpp choices_writer.cpp completion.cpp
          connection.cpp constraint_fields.cpp embeddings.cpp fields.cpp fleet.cpp guard.cpp http.cpp
          kv_service.cpp listener.cpp logprobs.cpp message_writer.cpp messages_request.cpp metrics.cpp
          model_pool.cpp page.cpp parts_writer.cpp refused_fields.cpp request.cpp request_log.cpp response_store.cpp
          response_writer.cpp responses_request.cpp server.cpp tokens.cpp
  PUBLIC pd_conversation
  PRIVATE pd_remote)
target_include_directories(pd_server SYSTEM PRIVATE ${HTTPLIB_INCLUDE_DIR})
if(PD_SANITIZE AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # With a sanitizer on, GCC wrongly warns inside the std::regex that httplib uses.
  target_compile_options(pd_server PRIVATE -Wno-maybe-uninitialized)
endif()

# The chat page's files become raw string literals, which page.cpp includes.
set(literals "")
foreach(name index.html page.css page.js api.js markdown.js saved.js timeline.js turn.js)
  file(READ page/${name} text)
  string(APPEND literals "{\"/${name}\", R\"page_file(${text})page_file\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/${name})
endforeach()
file(CONFIGURE OUTPUT server/page_files.inc CONTENT "@literals@" @ONLY)
target_include_directories(pd_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
