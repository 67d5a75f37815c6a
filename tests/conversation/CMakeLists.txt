pd_library(pd_test_scripts SOURCES scripted_model.cpp PUBLIC pd_conversation pd_test_support)
pd_test(conversation_test SOURCES control_tokens_test.cpp prompter_test.cpp responder_test.cpp
  saved_prompts_test.cpp
  LIBRARIES pd_test_scripts)
