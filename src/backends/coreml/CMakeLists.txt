add_subdirectory(ane)
