pd_test(tokenizer_test
  SOURCES detokenizer_test.cpp load_test.cpp stop_filter_test.cpp styles.cpp tokenizer_test.cpp
  LIBRARIES pd_tokenizer)
