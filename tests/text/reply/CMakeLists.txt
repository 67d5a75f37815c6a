pd_test(reply_test SOURCES dialect_test.cpp reply_test.cpp LIBRARIES pd_reply)
