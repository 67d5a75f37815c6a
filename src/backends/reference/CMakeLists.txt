pd_library(pd_reference SOURCES forward.cpp reference.cpp PUBLIC pd_device)
