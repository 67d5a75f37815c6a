pd_test(chat_test SOURCES chat_template_test.cpp jinja_test.cpp LIBRARIES pd_chat)
