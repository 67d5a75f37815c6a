add_subdirectory(tokenizer)
add_subdirectory(chat)
add_subdirectory(reply)
add_subdirectory(grammar)
