pd_library(pd_hub
  SOURCES cache.cpp download.cpp gguf_names.cpp http.cpp hub.cpp local.cpp model_name.cpp names.cpp
          partial_file.cpp preflight.cpp repository.cpp retry.cpp settings.cpp stored.cpp truncation.cpp
  PUBLIC pd_base
  PRIVATE pd_model CURL::libcurl OpenSSL::Crypto)
