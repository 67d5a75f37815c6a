pd_test(hub_test
  SOURCES cache_test.cpp download_test.cpp find_model_test.cpp gguf_test.cpp mock_hub.cpp
          preflight_test.cpp settings_test.cpp stored_test.cpp ../gguf/writer.cpp
  LIBRARIES pd_hub pd_model OpenSSL::Crypto)
target_include_directories(hub_test SYSTEM PRIVATE ${HTTPLIB_INCLUDE_DIR})
