pd_test(remote_test SOURCES identity_test.cpp wire_test.cpp LIBRARIES pd_remote)
