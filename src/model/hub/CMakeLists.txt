pd_library(pd_hub
  SOURCES cache.cpp download.cpp gguf_names.cpp http.cpp hub.cpp local.cpp names.cpp
          partial_file.cpp repository.cpp settings.cpp
  PUBLIC pd_base
  PRIVATE CURL::libcurl OpenSSL::Crypto)
