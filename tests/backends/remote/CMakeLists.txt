pd_test(remote_test
  SOURCES identity_test.cpp weights_test.cpp wire_test.cpp ../../model/gguf/writer.cpp
  LIBRARIES pd_remote pd_test_models)
