pd_test(reply_test SOURCES reply_test.cpp LIBRARIES pd_reply pd_chat pd_tokenizer)
