pd_library(pd_hub
  SOURCES cache.cpp download.cpp http.cpp hub.cpp names.cpp partial_file.cpp repository.cpp
          settings.cpp
  PUBLIC pd_base
  PRIVATE CURL::libcurl OpenSSL::Crypto)
